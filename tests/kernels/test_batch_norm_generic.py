"""The CUDA kernel for any shape: which of its forms a shape gets, and that each is right."""

import pytest
from conformance import check_requests
from helpers import H100, entries, request_for, write_manifest

from autotune.core.device import choose
from autotune.store.programs import Programs

FORMS = {  # fixed plane, short, whole
    (5, 3, 40, 104): (0, False, True),
    (41, 3, 33, 37): (0, False, False),
    (37, 5, 14, 14): (0, True, True),
    (1201, 3, 9, 11): (0, True, False),
    (53, 24, 7, 7): (49, False, True),
    (67, 512, 7, 7): (49, False, True),
    (3, 6, 5): (5, False, True),
    (701, 12, 5, 6): (30, False, False),
    (301, 72): (1, False, True),
    (20011, 6): (1, False, False),
}


def generic_requests(folder, op, shapes, device, **row):
    rows = [{"x_shape": list(shape), "dtypes": ["float16"], **row} for shape in shapes]
    return [
        request_for(each.op, each.workload, next(each.op.default_configs(each.workload, device, generic=True)), device)
        for each in entries(write_manifest(folder, op, *rows))
    ]


def test_each_shape_gets_its_form(tmp_path):
    requests = generic_requests(tmp_path, "batch_norm", FORMS, H100, training=True)
    assert [tuple(map(each.config.get, ("plane", "short", "whole"))) for each in requests] == list(FORMS.values())


@pytest.mark.parametrize(("channels", "group"), [(2048, 8), (512, 4), (256, 2), (64, 8)])
def test_small_planes_are_grouped_so_as_to_fill_the_card(channels, group, tmp_path):
    (request,) = generic_requests(tmp_path, "batch_norm", [(128, channels, 7, 7)], H100, training=True)
    assert request.config["group"] == group


@pytest.mark.parametrize("rest", [(64, 112, 112), (256, 14, 14), (512, 7, 7), (1000,)], ids=str)
def test_two_hundred_batch_sizes_need_two_builds_at_most(rest, tmp_path):
    shapes = [(samples, *rest) for samples in range(2, 1002, 5)]
    programs, requests = Programs(tmp_path), generic_requests(tmp_path, "batch_norm", shapes, H100, training=True)
    assert len({programs.of(each).program for each in requests}) <= 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "row"),
    [
        ("batch_norm", {"training": True}),
        ("batch_norm_relu", {"training": False, "residual": True}),
        ("batch_norm_relu_backward", {"training": True, "residual": True}),
    ],
    ids=["forward", "inference", "backward"],
)
def test_every_form_is_right(op, row, tmp_path, cache):
    check_requests(generic_requests(tmp_path, op, FORMS, choose("cuda"), **row), cache)
