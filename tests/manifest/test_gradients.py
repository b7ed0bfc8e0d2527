import pytest
import torch
from helpers import entries
from torch import Tensor

import autotune
from autotune import Template, ops

pytestmark = pytest.mark.quick


def mix_gradients(grad_out, a, b, needs):
    products = {"a": lambda: mix(grad_out, b.T), "b": lambda: mix(a.T[:, 1:], grad_out[1:])}
    return {name: product() for name, product in products.items() if name in needs}


@autotune.op(Template("unused:kernel"), modes=["deterministic"], backward=mix_gradients)
def mix(a: Tensor, b: Tensor, mask: Tensor | None = None) -> Tensor:
    return a @ b


def real_backward_keys(folder, function, workload, needs):
    """Those that a recording sees when autograd runs on real tensors."""
    tensors = {name: spec and like(spec).requires_grad_(name in needs) for name, spec in workload.tensors.items()}
    plain = {name: workload[name] for name in function.definition.names if name not in tensors}
    with autotune.record(folder / "real.yaml"):
        out = function(**tensors, **plain)
        out.backward(torch.ones_like(out))
    return {entry.workload.key for entry in entries(folder / "real.yaml")} - {workload.key}


def like(spec):
    offset = spec.align % 16 // spec.itemsize
    return torch.ones(1000, dtype=spec.torch_dtype).as_strided(spec.shape, spec.element_strides, offset).detach()


@pytest.mark.parametrize(
    ("function", "row"),
    [
        (ops.batch_norm, "dtype: half, training: true"),
        (ops.batch_norm, "training: false, weight_shape: null, bias_shape: null"),
        (ops.batch_norm, "training: true, memory_format: channels_last, dtype: bf16"),
        (ops.batch_norm, "training: true, x_strides: [72, 9, 3, 1], x_align: 4"),
        (ops.batch_norm_relu, "training: false"),
    ],
)
def test_the_derived_key_is_that_of_a_real_backward_call(rows, tmp_path, function, row):
    forward, backward = rows(f"{{x_shape: [2, 4, 3, 3], direction: both, {row}}}", op=function.__name__)
    assert {backward.workload.key} == real_backward_keys(tmp_path, function, forward.workload, ["input"])
    assert (backward.op.name, backward.id) == (f"{function.__name__}_backward", forward.id)


def test_a_row_and_an_eager_recording_list_what_a_compiled_graph_calls(rows, tmp_path):
    row = "{x_shape: [2, 4, 3, 3], direction: both, training: true, residual: true, memory_format: channels_last}"
    forward, in_eager, in_graph = rows(row, op="batch_norm_relu")
    assert (in_eager.op.name, in_graph.op.name) == ("batch_norm_relu_backward", "batch_norm_backward")
    keys = real_backward_keys(tmp_path, ops.batch_norm_relu, forward.workload, ["input"])
    assert keys == {in_eager.workload.key, in_graph.workload.key}
    assert [entry.calls for entry in entries(tmp_path / "real.yaml")] == [1, 1, 1]

    compiled = torch.compile(ops.batch_norm_relu, backend="aot_eager")
    compiled.definition = ops.batch_norm_relu.definition
    assert real_backward_keys(tmp_path, compiled, forward.workload, ["input"]) == {in_graph.workload.key}
    assert [entry.calls for entry in entries(tmp_path / "real.yaml")] == [1, 1]


@pytest.mark.parametrize(
    ("needs", "endings"),
    [(["a"], ["grad-a"]), (["b"], ["grad-b"]), (["b", "a"], ["grad-a-b-call1", "grad-a-b-call2"])],
)
def test_requires_grad_chooses_the_calls_of_a_users_op(rows, tmp_path, needs, endings):
    forward, *backward = rows(f"{{a_shape: 5x3, b_shape: 3x7, direction: both, requires_grad: {needs}}}", op="mix")
    assert {entry.workload.key for entry in backward} == real_backward_keys(tmp_path, mix, forward.workload, needs)
    assert [entry.id for entry in backward] == [f"5x3-3x7-float32-backward-{ending}" for ending in endings]


def test_backward_workloads_keep_the_rows_modes_and_settings(rows):
    row = "{a_shape: 5x3, b_shape: 3x7, mask_shape: 1, direction: backward, deterministic: true, tags: t, calls: 9}"
    found = rows(row, op="mix")
    assert [(entry.workload["deterministic"], entry.tags, entry.calls) for entry in found] == [(True, ("t",), 9)] * 2


def test_a_backward_workload_takes_the_space_of_its_own_op(load):
    forward, backward = load(
        "batch_norm:\n  space: {block: 16}\n"
        "  workloads: {x_shape: 4x3, training: true, direction: both, requires_grad: x}\n"
        "batch_norm_backward:\n  space: {block: 32}\n"
    )
    assert (forward.overrides, backward.overrides) == ({"block": [16]}, {"block": [32]})
    assert backward.id == "4x3-float32-grad-input"


@pytest.mark.parametrize(
    ("backward", "keys", "cause"),
    [
        (None, "direction: both", "declares no backward"),
        (lambda grad_out: {"x": grad_out * 2}, "direction: backward", "calls no tuned op"),
        (lambda grad_out: {"x": grad_out * grad_out.max().item()}, "direction: both", "tensors without values"),
        (lambda grad_out: {}, "direction: both, requires_grad: x", "has no gradient for x"),
    ],
)
def test_a_backward_that_cannot_be_derived_is_explained(rows, backward, keys, cause):
    @autotune.op(Template("unused:kernel"), backward=backward)
    def doubled(x: Tensor) -> Tensor:
        return x * 2

    with pytest.raises(autotune.ManifestError, match=rf"m\.yaml:3: .*{cause}"):
        rows(f"{{x_shape: [4], {keys}}}", op="doubled")
