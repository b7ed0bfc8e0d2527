"""An outside package's op, layer and fusions, written with public names alone."""

import copy
import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import python, served_by
from patch_models import net
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from toy_ops import scale_kernel, scaled_sine

import autotune
from autotune import Fusion, Step, watching

fused = []


class Sine(nn.Module):
    def forward(self, x: torch.Tensor, factor: float = 2.0) -> torch.Tensor:
        return torch.sin(x) * factor


@autotune.register_layer
class TunedSine(autotune.Layer, Sine, replaces=Sine):
    def tuned_forward(self, x, factor=2.0):
        return scaled_sine(x, factor)


def noting(name, step):
    return lambda layer, x, *others: fused.append(name) or step(scaled_sine(x), *others)


def same_shape(layer, x, other):
    return other.shape == x.shape


LEAKY, MUL = Step("leaky", (nn.LeakyReLU, F.leaky_relu)), Step("mul", (operator.mul, "mul"), binary=True)
autotune.register_fusion(Fusion((TunedSine,), (LEAKY,), noting("leaky", F.leaky_relu)))
autotune.register_fusion(Fusion((TunedSine,), (MUL,), noting("mul", torch.mul), accepts=same_shape))


def sine(x, factor=2.0):
    return torch.sin(x) * factor


def sine_and_leaky(x, factor):
    fused.append("function")
    return F.leaky_relu(scaled_sine(x, factor))


autotune.register_function(sine, scaled_sine)
autotune.register_fusion(Fusion((sine,), (LEAKY,), sine_and_leaky))


@pytest.fixture
def x():
    return torch.randn(8, 16)


def test_a_patched_layer_runs_the_op_and_so_do_its_copies(x):
    layer = autotune.patch(Sine())
    compiled = torch.compile(copy.deepcopy(layer), backend="eager", fullgraph=True)
    for each in (layer, pickle.loads(pickle.dumps(layer)), compiled):
        out, served = served_by(lambda each=each: each(x, factor=3.0))
        assert served == {"default": 1}
        assert_close(out, 3 * x.sin())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "tool",
    [
        lambda model, x: torch.jit.script(model),
        torch.jit.trace,
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["script", "trace", "fx", "export"],
)
def test_a_tracer_gets_the_replaced_forward(tool, x):
    program = tool(autotune.patch(nn.Sequential(Sine())), x)
    out, served = served_by(lambda: program(x))
    assert served == {}
    assert_close(out, 2 * x.sin())


def test_a_mode_gets_the_replaced_forward(x):
    with FlopCounterMode(display=False):
        assert served_by(lambda: TunedSine()(x))[1] == {"torch": 1}


def test_a_layer_knows_when_the_code_that_it_stands_for_is_replaced(monkeypatch):
    class Tuned(autotune.Layer, nn.Mish, replaces=nn.Mish, stands_for=["mish"]):
        def tuned_forward(self, x):
            return "tuned"

    assert Tuned()(1) == "tuned"
    monkeypatch.setattr(F, "mish", lambda x, inplace: "replaced")
    assert (Tuned.is_monkeypatched(), Tuned()(1)) == (True, "replaced")
    with pytest.raises(autotune.DefinitionError, match="stands_for names 'mush'"):
        type(Tuned)("Misspelt", (autotune.Layer, nn.Mish), {"__module__": ""}, replaces=nn.Mish, stands_for=["mush"])


def fusions_in(model, patched, x):
    fused.clear()
    assert_close(patched(x), model(x))
    return fused


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x: F.leaky_relu(self.sine(x)), ["leaky"]),
        (lambda self, x: self.leaky(self.sine(x)), ["leaky"]),
        (lambda self, x: x * self.sine(x), ["mul"]),
        (lambda self, x: self.leaky(sine(x)), ["function"]),
        (lambda self, x: self.leaky(sine(factor=3.0, x=x)), ["function"]),
        (lambda self, x: self.sine(x).mul(x[0]), []),  # which `accepts` refuses
        (lambda self, x: F.leaky_relu(self.sine(x), 0.5), []),
        (lambda self, x: F.leaky_relu(self.sine(x), negative_slope=0.5), []),
        (lambda self, x: self.steep(self.sine(x)), []),
        (lambda self, x: self.leaky(self.sine(x, factor=3.0)), []),
    ],
)
def test_a_fusion_runs_only_where_it_is_what_was_written(forward, expected, x):
    model = net(forward, sine=Sine(), leaky=nn.LeakyReLU(), steep=nn.LeakyReLU(0.5))
    assert fusions_in(model, autotune.patch(copy.deepcopy(model), fuse=True, verbose=False), x) == expected


def test_an_op_takes_the_place_of_the_function_that_it_was_registered_for(x):
    model = autotune.patch(net(lambda self, x: sine(x, 3.0) + 1))
    assert_close(served_by(lambda: model(x)), (3 * x.sin() + 1, {"default": 1}))


def test_a_step_whose_option_changes_is_no_longer_fused(x):
    model = nn.Sequential(Sine(), nn.LeakyReLU())
    patched = autotune.patch(copy.deepcopy(model), fuse=True, verbose=False)
    assert fusions_in(model, patched, x) == ["leaky"]
    model[1].negative_slope = patched[1].negative_slope = 0.5
    assert fusions_in(model, patched, x) == []


def declare(*bases, **members):
    members |= {"__module__": __name__}
    return autotune.register_layer(type(autotune.Layer)("Ours", (autotune.Layer, *bases), members, replaces=Sine))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: autotune.register_layer(Sine), "replaces=Theirs"),
        (lambda: declare(nn.Tanh, tuned_forward=print), "must derive from it"),
        (lambda: declare(Sine, tuned_forward=print, __init__=print), "can have no __init__"),
        (lambda: declare(Sine, tuned_froward=print), "needs a tuned_forward"),
        (lambda: autotune.register_fusion(Fusion((Sine,), (LEAKY,), print)), "derive from autotune.Layer"),
        (lambda: autotune.register_fusion(Fusion((torch.cos,), (LEAKY,), print)), "registered functions"),
        (lambda: autotune.register_function(torch.cos, torch.sin), "needs an op"),
        (lambda: autotune.register_function(Sine, scaled_sine), "takes a function"),
        (lambda: autotune.register_fusion(Fusion((TunedSine,), (), print)), "one or more steps"),
    ],
)
def test_a_wrong_declaration_names_its_cause(make, message):
    with pytest.raises(autotune.DefinitionError, match=message):
        make()


def test_a_users_layer_takes_the_place_of_a_built_in_one():
    code = """
        import json, torch, autotune

        @autotune.register_layer
        class Mine(autotune.Layer, torch.nn.Linear, replaces=torch.nn.Linear):
            def tuned_forward(self, input):
                return "mine"

        print(json.dumps(autotune.patch(torch.nn.Linear(2, 2))(torch.ones(2))))
    """
    assert python(code) == "mine"


def test_a_forward_can_ask_what_watches_it(x):
    answers = []

    class Asking(nn.Module):
        def forward(self, x):
            asked = ("is_watched", "is_traced", "is_fx_tracing", "is_jit_tracing", "dispatch_mode_count")
            answers.append({name for name in asked if getattr(watching, name)()})
            return x + 1

    Asking()(x)
    torch.fx.symbolic_trace(Asking())
    with FlopCounterMode(display=False):
        Asking()(x)
        with watching.unwatched():
            Asking()(x)
    traced, watched = {"is_watched", "is_traced", "is_fx_tracing"}, {"is_watched", "dispatch_mode_count"}
    assert answers == [set(), traced, watched, set()]
    assert served_by(watching.count_torch_call)[1] == {"torch": 1}
    assert watching.version_of(x) != watching.version_of(x.add_(1))
    assert not watching.is_func_wrapped(x)
    assert torch.func.vmap(lambda row: row * watching.is_func_wrapped(row))(x).equal(x)


def test_callbacks_get_a_workload_and_a_device_and_tuning_tunes(x, cache):
    seen = []

    def covers(workload: autotune.Workload, device: autotune.Device):
        seen.append((type(workload), workload.op, workload.tensors["x"].shape, type(device), device.kind))
        return True

    @autotune.op(autotune.Template(scale_kernel, space={"block": [8], "laps": [1]}, covers=covers), scalars="factor")
    def own_sine(x, factor=2.0):
        return x.sin() * factor

    with autotune.configure(on_miss="error"):
        with pytest.raises(autotune.NotTunedError):
            own_sine(x)
        assert "will tune it first" in autotune.explain(own_sine.tuning, x).reason
        with pytest.raises(autotune.NotTunedError):
            scaled_sine(x)
        assert served_by(lambda: (scaled_sine.tuning(x), scaled_sine(x)))[1] == {"exact": 2}
    autotune.explain(own_sine, x)
    assert set(seen) == {(autotune.Workload, "own_sine", (8, 16), autotune.Device, "cpu")}
