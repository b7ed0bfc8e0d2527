import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor

import autotune

pytestmark = pytest.mark.quick


def keys(entries):
    return [(entry.id, entry.workload.key) for entry in entries]


def test_a_sweep_gives_the_ids_and_keys_of_its_rows_written_out(rows):
    swept = rows(
        "{x_shape: [N, CHW], dtypes: [half, float], sweep: "
        "{N: [1, 5], CHW: [[4, 3, 3], 6x2x2], training: [yes, no], memory_format: [contiguous, channels_last]}}"
    )
    crossed = itertools.product([1, 5], ["4, 3, 3", "6, 2, 2"], ["true", "false"], ["contiguous", "channels_last"])
    row = "{{x_shape: [{}, {}], training: {}, memory_format: {}, dtypes: [half, float]}}"
    assert keys(swept) == keys(rows(*(row.format(*values) for values in crossed)))
    assert len({entry.id for entry in swept}) == len({entry.workload.key for entry in swept}) == 32


def test_a_swept_dimension_serves_several_shapes_and_may_be_an_argument(rows):
    @autotune.op(autotune.Template("unused:kernel"))
    def grouped(x: Tensor, w: Tensor, groups: int = 1) -> Tensor:
        return x

    found = rows("{x_shape: (2, C), w_shape: [groups, C], sweep: {C: [4, 6], groups: 2}}", op="grouped")
    assert [entry.id for entry in found] == ["2x4-2x4-float32-groups-2", "2x6-2x6-float32-groups-2"]
    assert [entry.workload["groups"] for entry in found] == [2, 2]


def test_a_sweep_overrules_a_merged_key(rows):
    found = rows("&a {x_shape: [2, 3], training: yes}", "{<<: *a, sweep: {x_shape: [(4, 3), (5, 3)]}}")
    assert [entry.id for entry in found] == ["2x3-float32", "4x3-float32", "5x3-float32"]


@pytest.mark.parametrize("devices", ["devices: [cpu, cuda]", "sweep: {devices: [cpu, cuda]}"])
def test_devices_cross_and_the_other_kind_is_skipped_with_a_reason(tmp_path, devices):
    (tmp_path / "m.yaml").write_text(f"batch_norm: {{workloads: [{{x_shape: [2, 3], training: yes, {devices}}}]}}")
    assert [(each.id, each.status, each.reason) for each in autotune.tune(tmp_path, device="cpu", dry_run=True)] == [
        ("2x3-float32-cpu", "planned", None),
        ("2x3-float32-cuda", "skipped", "its row is for cuda only"),
    ]


IDS = {
    "training: true, dtype: half": ["2x4x3x3-float16"],
    "training: true, eps: 0.1, tags: a, devices: cuda, weight_shape: [4], x_align: 16": ["2x4x3x3-float32"],
    "training: false": ["2x4x3x3-float32-no-training"],
    "dtype: bf16": ["2x4x3x3-bfloat16-training", "2x4x3x3-bfloat16-no-training"],
    "training: true, memory_format: channels_last": ["2x4x3x3-float32-channels-last"],
    "bias_shape: null, training: true, weight_shape: null": ["2x4x3x3-float32-no-weight-no-bias"],
    "training: true, dtype: half, weight_dtype: half": ["2x4x3x3-float16-weight-float16"],
    "training: true, x_align: 4": ["2x4x3x3-float32-x_align-4"],
    "training: true, x_strides: [72, 9, 3, 1]": ["2x4x3x3-float32-x_strides-72x9x3x1"],
    "training: true, label: stem": ["stem-float32"],
    "training: true, label: stem, memory_format: channels_last": ["stem-float32-channels-last"],
    "label: head, sweep: {training: [true, false]}": ["head-float32-training", "head-float32-no-training"],
    "training: true, sweep: {label: [no, 1e3]}": ["no-float32", "1e3-float32"],
}


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(st.sampled_from(list(IDS)), min_size=1, unique=True) | st.permutations(list(IDS)))
def test_an_id_follows_from_its_own_row_whatever_the_others_are(rows, chosen):
    found = rows(*(f"{{x_shape: [2, 4, 3, 3], {row}}}" for row in chosen))
    assert [entry.id for entry in found] == [name for row in chosen for name in IDS[row]]


def test_a_labelled_sweep_names_its_dimensions(rows):
    found = rows("{x_shape: [N, 4, HW], training: true, label: stem, sweep: {N: [2, 5], HW: [[7, 7]]}}")
    assert [entry.id for entry in found] == ["stem-float32-HW-7x7-N-2", "stem-float32-HW-7x7-N-5"]


def test_different_workloads_with_one_label_get_ids_that_do_not_depend_on_their_order(rows):
    both = ["{x_shape: [2, 3], training: true, label: a}", "{x_shape: [2, 4], training: true, label: a}"]
    found = keys(rows(*both))
    assert found == keys(rows(*both[::-1]))[::-1]
    assert [name for name, _ in found] == ["a-float32-input-2x3", "a-float32-input-2x4"]
