"""`autotune.fuse`."""

import math
import sys
import textwrap
from functools import partial
from typing import Annotated, Literal, NewType, Optional, TypeVar

import pytest
import torch
import torch.nn.functional as F
from conformance import Call
from helpers import ROOT, cli, entries, python, served_by, tune, workload_of, write_manifest
from torch.testing import assert_close
from typing_extensions import TypeAliasType

import autotune
from autotune import ops
from autotune.definition import registry

LIMIT = 6
Logits = NewType("Logits", torch.Tensor)
Bounded = TypeVar("Bounded", bound=torch.Tensor)
Count = TypeAliasType("Count", int)
Shaped = type("Shaped", (), {"array_type": torch.Tensor})  # as jaxtyping makes them


@pytest.fixture(autouse=True)
def built_in_gelu_is_not_hidden():
    """From the manifests of later tests, by the function of that name below."""
    yield
    registry._ops.pop("gelu", None)


def hardswish(x):
    return x * torch.clamp(x + 3, 0, 6) / 6


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def gated(x, gate, slope: float = 0.1, shift=2):
    return torch.where((x > 0) & ~(gate < -1), x, slope * x) * F.sigmoid(gate) - shift


def kinked(x, y):
    return (
        torch.maximum(x, y).clamp(min=y * y - 3).clamp(max=2.5)
        + x.minimum(-y).abs()
        + x.floor()
        + 2**x
        + y**4
        + y.abs() ** x
    )


def unused(x, y, z):
    return (1 / (x.exp() + 1)).where(y != 0, -x)


def compared(x, y):
    return (x >= y) | x.isnan()


def capped(x):
    return x.clamp(max=LIMIT)


def scaled_cap(x):
    return 2 * capped(x)


def fused_call(function, *arguments, **options):
    return Call(autotune.fuse(function), function, arguments, options, {}, {"rtol": 1e-4, "atol": 1e-4})


def test_results_and_gradients_are_those_of_the_function(device):
    def floats(*shape, requires_grad=True):
        """Halves, so that ties and kinks are met."""
        return (torch.randint(-8, 9, shape, device=device) / 2).requires_grad_(requires_grad)

    integers = torch.randint(-3, 3, (5, 33), device=device)
    calls = [
        fused_call(hardswish, floats(5, 33)),
        fused_call(hardswish, integers),
        fused_call(gelu, floats(33, 5).t()),
        fused_call(gated, floats(5, 33), floats(33), slope=0.3, shift=-1.5),
        fused_call(gated, floats(5, 1), floats(33, requires_grad=False)),
        fused_call(kinked, floats(5, 33), floats(5, 33)),
        fused_call(unused, floats(5, 33), floats(33), floats(7, 2)),
        fused_call(compared, floats(5, 33), integers),
        fused_call(lambda x, scale: x * scale + x * x - 1, floats(5, 33), 2.5),
        fused_call(lambda x, n: (x * n + 1) ** 2, integers.to(torch.int8), 50),
        fused_call(hardswish, floats(0, 3)),
    ]
    for call in calls:
        call.check()


def test_one_kernel_each_way_and_scalars_build_nothing(device, cache):
    fused, (x, gate) = autotune.fuse(gated), torch.randn(2, 8, 64, device=device, dtype=torch.float16)
    for slope in (0.1, 0.7):
        result, sources = served_by(lambda slope=slope: fused(x.requires_grad_(), gate, slope))
        assert_close(result, gated(x.float(), gate.float(), slope).half())
        assert sources == served_by(lambda result=result: result.backward(gate))[1] == {"default": 1}
    assert len(list(cache.glob("binaries/*.json"))) == 2


def test_built_in_ops_and_fused_functions_can_be_called_inside():
    inner = autotune.fuse(hardswish)
    outer = autotune.fuse(lambda x: ops.add(ops.relu(inner(x)), ops.round(x, decimals=1), alpha=2))
    x = torch.randn(100)
    result, sources = served_by(lambda: outer(x))
    assert_close(result, hardswish(x).relu() + 2 * x.round(decimals=1))
    assert sources == {"default": 1}


@pytest.mark.parametrize("function", [kinked, unused, gated], ids=lambda function: function.__name__)
def test_the_backward_that_pytorch_serves_is_right(function):
    backward = registry.find(f"{autotune.fuse(function).__name__}_backward")
    values = {each.name: each.default for each in backward.arguments}
    values |= {name: torch.randint(-8, 9, (50,)) / 2 for name in backward.tensor_names}
    assert_close(backward.run_torch(values), backward.reference(**values), equal_nan=True)


def test_a_long_chain_of_shared_steps_builds():
    def logistic(x):
        for _ in range(40):
            x = 2.5 * x * (1 - x)
        return x

    x = torch.rand(100, requires_grad=True)
    fused_call(logistic, x).check()


def _in_place(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sum(), r"sum cannot be fused, at .*test_fuse\.py:\d+"),
        (lambda x: torch.softmax(x, 0), "softmax cannot be fused"),
        (lambda x: F.layer_norm(x, (3,)), "layer_norm cannot be fused"),
        (lambda x: x @ x, "matmul"),
        (lambda x: x % 2, "remainder"),
        (lambda x: x[0], "indexing"),
        (lambda x: x / x.shape[0], "shape cannot"),
        (lambda x: x if x > 0 else -x, "a branch on an argument's value"),
        (lambda x, a=1.0: x * math.exp(a), "Python number"),
        (lambda x: torch.ones(3) * x, "a tensor that is not one of its arguments"),
        (lambda x: x.relu_(), "relu_ cannot"),
        (lambda x: F.relu(x, inplace=True), "relu in place"),
        (_in_place, "add in place"),
        (lambda x: torch.div(x, 2, rounding_mode="floor"), "rounding_mode"),
        (lambda x: x * 1j, "type complex"),
        (lambda x: (x, x), "one tensor made from its arguments, not a tuple"),
    ],
)
def test_what_cannot_be_fused_is_named(function, message):
    with pytest.raises(autotune.UnsupportedError, match=message):
        autotune.fuse(function)


@pytest.mark.parametrize(
    "function", [lambda *xs: xs[0], lambda x, mode="a": x, lambda x, y=None: x, lambda out: out, torch.exp]
)
def test_a_signature_that_cannot_be_fused(function):
    with pytest.raises(autotune.DefinitionError, match=r"xs|mode|y must|'out'|in a lambda"):
        autotune.fuse(function)


SPELLINGS = {
    "Tensor": [
        "Tensor", torch.nn.Parameter, torch.LongTensor, Logits, "Logits", Bounded, Shaped, torch.Tensor | float,
        Annotated[torch.Tensor, "rows"], "Float[Tensor, 'rows']", "torch.Unknown", "one value for each row",
    ],
    "float": [float, "float", int | float, torch.types.Number, Optional["float"], Annotated[float, int]],
    "int": [int, "Count", Count, Literal[1, 2], "Union[int, bool]"],
    "bool": [bool, Literal[True]],
}  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "annotation"), [(kind, each) for kind, spellings in SPELLINGS.items() for each in spellings], ids=str
)
def test_an_annotation_tells_a_tensor_from_a_number(kind, annotation):
    def scaled(x, scale):
        return x * scale

    scaled.__annotations__ = {"scale": annotation}
    for function in (scaled, partial(scaled)):
        assert autotune.fuse(function).definition.arguments[1].type == kind


def test_an_annotation_that_cannot_be_read_leaves_it_to_the_default():
    def shifted(x, scale: "Scale" = 0.5, steps: "Steps" = 2):  # noqa: F821
        return x * scale + steps

    assert [each.type for each in autotune.fuse(shifted).definition.arguments] == ["Tensor", "float", "int"]


def test_an_annotation_of_neither_a_tensor_nor_a_number():
    def shifted(x, shifts: list[int]):
        return x + 1

    with pytest.raises(autotune.DefinitionError, match="shifts must be a tensor or a number"):
        autotune.fuse(shifted)


def test_the_key_follows_the_function_and_its_constants():
    def scaled_by(factor):
        return lambda x: x * factor

    functions = [scaled_by(2.0), scaled_by(2.0), scaled_by(2.5), lambda x: x + 2.0]
    keys = [workload_of(autotune.fuse(each, name="scaled"), torch.ones(3)).key for each in functions]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


def test_a_constant_that_changes_later_is_followed(monkeypatch):
    fused, x = autotune.fuse(scaled_cap), torch.arange(9.0, requires_grad=True)
    for limit in (6, 3, 6):
        monkeypatch.setitem(globals(), "LIMIT", limit)
        Call(fused, scaled_cap, (x,)).check()


def test_a_constant_that_keeps_changing_brings_a_warning(monkeypatch):
    fused = autotune.fuse(capped)
    with pytest.warns(autotune.AutotuneWarning, match="as an argument"), autotune.configure(allow_torch=True):  # noqa: PT031
        for limit in range(10):
            monkeypatch.setitem(globals(), "LIMIT", limit)
            assert fused(torch.full((3,), 20.0, dtype=torch.float64)).tolist() == [limit] * 3


def test_compiling_follows_a_changed_constant(monkeypatch):
    fused, x = autotune.fuse(scaled_cap), torch.arange(9.0, requires_grad=True)
    compiled = torch.compile(lambda x: fused(x), fullgraph=True, backend="aot_eager")
    for limit in (3, 6):
        monkeypatch.setitem(globals(), "LIMIT", limit)
        Call(compiled, scaled_cap, (x,)).check()


def test_names():
    assert [autotune.fuse(each).__name__ for each in (gelu, hardswish)] == ["gelu", "fused_hardswish"]
    assert autotune.fuse(name="mine")(gelu).__name__ == "mine"


def test_under_torch_compile(device):
    fused, x, gate = (
        autotune.fuse(gated),
        *(torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 33), 33)),
    )
    compiled = torch.compile(lambda x, gate: fused(x, gate, 0.3), fullgraph=True, backend="aot_eager")
    Call(compiled, lambda x, gate: gated(x, gate, 0.3), (x, gate)).check()


def test_pytorch_serves_float64_with_its_own_gradient():
    with autotune.configure(allow_torch=True):
        assert torch.autograd.gradcheck(autotune.fuse(gelu), torch.randn(5, dtype=torch.float64, requires_grad=True))
        assert autotune.fuse(lambda x, scale: x * scale)(torch.ones(1, dtype=torch.float64), 0.1).item() == 0.1


def test_it_is_named_in_a_manifest_and_tuned_both_ways(tmp_path, cache, device):
    row = {"x_shape": [64, 130], "direction": "both"}
    manifest = write_manifest(tmp_path, "fused_hardswish", row, imports=[ROOT / "examples" / "fused_hardswish.py"])
    results = tune(manifest, trials=2, device=device)
    assert [(each.op, each.status) for each in results] == [
        ("fused_hardswish", "tuned"),
        ("fused_hardswish_backward", "tuned"),
    ]
    x, gradient = torch.randn(64, 130, device=device, requires_grad=True), torch.randn(64, 130, device=device)
    fused = entries(manifest)[0].op.function
    assert served_by(lambda: fused(x).backward(gradient))[1] == {"exact": 2}


def test_a_script_is_recorded_and_tuned_and_an_edit_retires_its_winners(tmp_path, cache):
    script, manifest = tmp_path / "train.py", tmp_path / "model.yaml"
    source = textwrap.dedent("""
        import json, torch, autotune
        SLOPE = 0.1
        leaky = autotune.fuse(lambda x, bias: torch.where(x > bias, x, x * SLOPE) + bias)
        x, bias = torch.randn(8, 40, requires_grad=True), torch.randn(40, requires_grad=True)
        leaky(x, bias).backward(torch.ones(8, 40))
        print(json.dumps(autotune.stats()["exact"]))
    """)
    script.write_text(source)
    assert cli("record", "-o", manifest, "--", sys.executable, script).returncode == 0
    assert [each.status for each in tune(manifest, trials=1)] == ["tuned"] * 3
    environment = {"AUTOTUNE_CACHE_DIR": str(cache), "AUTOTUNE_ALLOW_TORCH": "0"}
    assert python(script, **environment) == 3
    script.write_text(source.replace("0.1", "0.2"))
    assert python(script, **environment) == 1  # the sum
