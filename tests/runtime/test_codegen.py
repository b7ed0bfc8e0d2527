"""Generated functions can be read like any others."""

import inspect
import linecache
import traceback
from pathlib import Path

import pytest
import torch
from patch_models import SHAPE, net, with_patched
from toy_ops import row_sums, scaled_sine

import autotune
from autotune.runtime.codegen import GUARD_FAILED, Call, IfElse, Source, unrolled

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def in_python(kernels_only):
    with autotune.configure(allow_native=False):
        yield


def generated_lines(error):
    return [each.line for each in traceback.extract_tb(error.tb) if each.filename.startswith("<autotune")]


def test_an_ops_function_shows_its_lines():
    with pytest.raises(autotune.ArgumentError) as error:
        scaled_sine(torch.randn(8, 16), "big")
    (line,) = generated_lines(error)
    assert "_make_plan" in line
    source = inspect.getsource(scaled_sine.__code__)
    assert source.startswith("def scaled_sine(x, factor=")
    assert line in source
    assert "x.sin() * factor" in inspect.getsource(scaled_sine)  # the op itself stands for its reference


def test_a_backward_pass_shows_its_lines():
    op = autotune.op(*scaled_sine.definition.templates, name="bad", scalars="factor", backward=lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError) as error:
        op(scaled_sine.__wrapped__)(torch.randn(8, 16, requires_grad=True)).sum().backward()
    assert generated_lines(error) == ["_found = _callback(x=x,)"]


def test_a_fused_forward_shows_its_lines():
    _, patched = with_patched(net(lambda self, x: self.relu(self.bn(x)).view(-1, 7)))
    with autotune.configure(on_miss="torch", allow_torch=True), pytest.raises(RuntimeError, match="invalid") as error:
        patched(torch.randn(SHAPE))
    (line,) = generated_lines(error)
    assert line.endswith(".view(-1, 7)")


def test_a_launch_shows_its_lines_and_shares_them_with_other_sizes():
    def files():
        return {name for name in linecache.cache if name.startswith("<autotune: row_sums")}

    row_sums(torch.randn(3, 6))
    before = files()
    row_sums(torch.randn(5, 6))
    assert files() == before
    source = inspect.getsource([*row_sums.dispatcher.plans.values()][-1].launch)
    assert source.startswith("def launch(x, bias, halved):")
    assert all(text in source for text in ("sums = _new_sums", "_kernel", "return (sums, total)"))


def test_an_unrolled_function_has_the_values_that_it_was_given():
    values = (float("inf"), [-0.0, "$x\n"], {torch.float16: slice(None, 2)}, (...,), ())
    statements = [("y", IfElse([Source("x > 1")], Call("bit_length", [Source("x")]), Call(int, ["11"], {"base": 2})))]
    function = unrolled("example", "test", ["x"], statements, (Source("y"), values), guards=["x > 0"])
    assert [function(x) for x in (8, 1, 0)] == [(4, values), (3, values), GUARD_FAILED]


def test_only_one_module_compiles_functions():
    root = Path(autotune.__file__).parent
    files = [path for package in ("runtime", "patching") for path in (root / package).glob("*.py")]
    assert [path.name for path in files if "exec(" in path.read_text()] == ["codegen.py"]
