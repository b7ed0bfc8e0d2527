"""A binary serves a workload only after it has passed the check on it."""

import os
import sys
import types

import pytest
import tilelang.language as T
import torch
from helpers import python, served_by
from small_kernels import doubling, mapped
from torch.testing import assert_close

import autotune
from autotune.runtime import dispatch, kernels
from autotune.workers.prover import prover


@pytest.fixture
def checks(monkeypatch):
    """The status of each check that is run."""
    statuses, check = [], prover.check

    def counted(*arguments):
        outcome = check(*arguments)
        statuses.append(outcome[0])
        return outcome

    monkeypatch.setattr(prover, "check", counted)
    return statuses


def in_blocks(x, block):
    return mapped(x, lambda value: 2 * value, block)


@pytest.mark.quick
def test_a_config_that_is_wrong_here_gives_way_to_the_next_and_each_is_checked_once(device, cache, checks):
    op, x = doubling(in_blocks, space={"block": [8, 4]}), torch.randn(12, device=device)
    for _ in range(2):
        assert_close(op(x), 2 * x)
        dispatch.forget_plans()
    assert checks == ["wrong", "ok"]
    choice = autotune.explain(op, x)
    assert choice.config == {"block": 4}
    assert "{'block': 8} is passed over, since it failed its check: out differs" in choice.reason


def test_when_every_config_is_wrong_pytorch_serves_or_it_is_an_error(cache):
    op, x = doubling(in_blocks, space={"block": [8]}), torch.randn(12)
    for _ in range(2):  # by the check, and then by its stored verdict
        with pytest.raises(autotune.UnsupportedError, match="failed its check: out differs"):
            op(x)
    with autotune.configure(allow_torch=True):
        y, served = served_by(lambda: op(x))
        assert "failed its check" in autotune.explain(op, x).reason
    assert_close(y, 2 * x)
    assert served == {"torch": 1}


def test_a_config_that_crashes_costs_the_caller_nothing(device, cache, checks):
    def kernel(x, reach):
        @T.prim_func
        def main(x: T.Tensor((8,), "float32"), out: T.Tensor((8,), "float32")):
            with T.Kernel(8, threads=1) as i:
                beyond = T.Tensor((reach + 8,), "float32", out.data)
                beyond[reach + i] = 2 * x[i]

        return main

    x = torch.randn(8, device=device)
    assert_close(doubling(kernel, space={"reach": [2**44, 0]})(x), 2 * x)
    assert checks == ["crash" if device == "cpu" else "error", "ok"]


def test_the_callers_tensors_and_random_state_are_untouched(device, cache, checks):
    def kernel():
        @T.prim_func
        def main(total: T.Tensor((8,), "float32"), out: T.Tensor((8,), "float32")):
            with T.Kernel(8, threads=1) as i:
                total[i] += 1
                out[i] = total[i]

        return main

    op = autotune.op(autotune.Template(kernel), name="count", mutates=["total"])(lambda total: total.add_(1).clone())
    total, drawn = torch.zeros(8, device=device), []
    for call in (lambda: None, lambda: op(total)):
        torch.manual_seed(1)
        call()
        drawn.append([torch.rand(1), torch.rand(1, device=device)])
    assert (checks, total.tolist(), drawn[0]) == (["ok"], [1] * 8, drawn[1])


def test_the_check_sees_the_values_that_the_caller_has_now(cache, tmp_path, monkeypatch):
    settings = types.ModuleType("gain_settings")
    settings.__file__, settings.gain, settings.unsendable = str(tmp_path / "gain_settings.py"), 3.0, sys.stdin
    monkeypatch.setitem(sys.modules, "gain_settings", settings)
    monkeypatch.setenv("OFFSET", "5")

    @autotune.op(autotune.Template(lambda x: mapped(x, lambda value: value * settings.gain + 5)))
    def affine(x):
        return x * settings.gain + float(os.environ["OFFSET"])

    assert affine(torch.ones(8)).tolist() == [8] * 8
    monkeypatch.setenv("OFFSET", "6")  # the kernel is the same, and its proof is of another reference
    dispatch.forget_plans()
    with pytest.raises(autotune.UnsupportedError, match="out differs"):
        affine(torch.ones(8))


def test_a_reference_may_call_other_ops(cache):
    inner = doubling(in_blocks, space={"block": [4]})
    outer = autotune.op(
        autotune.Template(lambda x: mapped(x, lambda value: -2 * value)), name="outer", outputs={"out": lambda x: x}
    )
    assert outer(lambda x: autotune.ops.neg(inner(x)))(torch.ones(8)).tolist() == [-2] * 8


SCRIPT = """
import functools, json, socket, threading, torch, autotune
from small_kernels import mapped
socket.setdefaulttimeout(30)
LOCK = threading.Lock()

@functools.lru_cache
def two():
    return 2

@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

def kernel(x, block):
    return mapped(x, lambda value: 2 * value, block)

make = functools.partial(autotune.op, autotune.Template(kernel, space={"block": [8, 4]}), outputs={"out": lambda x: x})

@make()
def cached(x):
    return torch.ops.aten.mul(x, two())

@make()
def locked(x):
    with LOCK:
        return twice(x)

print(json.dumps([op(torch.ones(12)).sum().item() for op in (cached, locked)]))
"""


def test_a_reference_may_hold_what_does_not_pickle(tmp_path, cache):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert python(tmp_path / "script.py", AUTOTUNE_CACHE_DIR=str(cache), AUTOTUNE_ALLOW_TORCH="0") == [24, 24]


def test_a_failure_is_not_stored_where_the_reference_could_change_unseen(cache, monkeypatch):
    template = autotune.Template(in_blocks, space={"block": [4]})
    op = autotune.op(template, name="unseen", outputs={"out": lambda x: x})(lambda x: x * int(os.environ["GAIN"]))
    monkeypatch.setenv("GAIN", "3")
    with pytest.raises(autotune.UnsupportedError, match="out differs"):
        op(torch.ones(8))
    monkeypatch.setenv("GAIN", "2")
    assert op(torch.ones(8)).tolist() == [2] * 8


def test_dynamic_dimensions_are_also_checked_apart(cache):
    def kernel(x):
        rows, columns = x.shape

        @T.prim_func
        def main(x: T.Tensor((rows, columns), "float32"), out: T.Tensor((rows, columns), "float32")):
            with T.Kernel(1):
                for i, j in T.grid(rows, columns):
                    out[i, j] = x[i, j] * (j <= i)

        return main

    causal = autotune.op(autotune.Template(kernel), name="causal", dynamic={"x": {0: "rows", 1: "columns"}})
    with pytest.raises(autotune.UnsupportedError, match="rows-doubled inputs"):
        causal(lambda x: x.tril(x.shape[1] - x.shape[0]))(torch.ones(16, 16))


def test_a_run_time_scalar_is_checked_at_another_value(cache):
    def kernel():
        @T.prim_func
        def main(x: T.Tensor((8,), "float32"), out: T.Tensor((8,), "float32"), factor: T.float32):
            with T.Kernel(8) as i:
                out[i] = x[i] / factor

        return main

    op = autotune.op(autotune.Template(kernel), name="times", scalars=["factor"])(lambda x, factor=1.0: x * factor)
    with pytest.raises(autotune.UnsupportedError, match="other-scalar inputs"):
        op(torch.ones(8))


def test_a_dynamic_size_outside_the_range_that_was_checked_is_checked(cache, checks):
    def kernel(x):
        (size,) = x.shape

        @T.prim_func
        def main(x: T.Tensor((size,), "float32"), out: T.Tensor((size,), "float32")):
            with T.Kernel(1):
                for i in T.serial(T.min(size, 100)):
                    out[i] = 2 * x[i]

        return main

    op = autotune.op(autotune.Template(kernel), name="short", dynamic={"x": {0: "size"}})(lambda x: 2 * x)
    assert [op(torch.ones(size)).sum() for size in (16, 9, 33)] == [32, 18, 66]
    assert checks == ["ok"]
    with pytest.raises(autotune.UnsupportedError, match="out differs"):
        op(torch.ones(500))
    dispatch.forget_plans()
    assert op(torch.ones(20)).sum() == 40
    assert checks == ["ok", "wrong"]


@pytest.mark.parametrize(("error", "cause"), [(MemoryError, "out of memory"), (ValueError, "ValueError")])
def test_a_workload_that_cannot_be_checked_goes_to_pytorch_with_no_verdict(error, cause, cache, checks):
    def refuse(x):
        raise error("no room")

    op = autotune.op(autotune.Template(in_blocks, space={"block": [4, 2]}), name="vast", inputs=refuse)(lambda x: 2 * x)
    with autotune.configure(allow_torch=True):
        with pytest.warns(autotune.AutotuneWarning, match="cannot be checked"):
            assert served_by(lambda: op(torch.ones(8)))[1] == {"torch": 1}
        assert cause in autotune.explain(op, torch.ones(8)).reason
    assert (len(checks), list(cache.glob("proofs/*/*")), len(list(cache.glob("binaries/*.so")))) == (1, [], 1)


def test_a_binary_that_the_driver_refuses_is_built_and_checked_again(cache, checks, monkeypatch):
    op, x, load = doubling(in_blocks, space={"block": [4]}), torch.randn(8), kernels.load
    op(x), dispatch.forget_plans()

    def refuse(*arguments):
        monkeypatch.setattr(kernels, "load", load)
        raise RuntimeError("cuModuleLoadData failed with error: CUDA_ERROR_INVALID_IMAGE")

    monkeypatch.setattr(kernels, "load", lambda binary, kind: kernels.Kernel(refuse, binary))
    (descriptor,) = cache.glob("binaries/*.json")
    built = descriptor.stat().st_mtime_ns
    with pytest.warns(autotune.AutotuneWarning, match="the driver refused"):
        assert_close([op(x), op(x)], [2 * x, 2 * x])
    assert (checks, descriptor.stat().st_mtime_ns > built) == (["ok", "ok"], True)


def test_a_reference_with_no_annotation_may_have_several_results(cache):
    def kernel():
        @T.prim_func
        def main(x: T.Tensor((8,), "float32"), out0: T.Tensor((8,), "float32"), out1: T.Tensor((8,), "float32")):
            with T.Kernel(8) as i:
                out0[i], out1[i] = 2 * x[i], 3 * x[i]

        return main

    x = torch.randn(8)
    for on_miss, source in (("default", "default"), ("torch", "torch")):
        op = autotune.op(autotune.Template(kernel), name="pair")(lambda x: (2 * x, 3 * x))
        with autotune.configure(on_miss=on_miss, allow_torch=True):
            results, served = served_by(lambda op=op: [op(x), op(x)])
        assert_close(results, [(2 * x, 3 * x)] * 2)
        assert served == {source: 2}


@pytest.mark.gpu
def test_a_check_does_not_spoil_a_capture(cache, checks):
    op, x, graph = doubling(in_blocks, space={"block": [8, 4]}), torch.zeros(12, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = op(x)
    x.fill_(3), graph.replay()
    assert (checks, y.tolist()) == (["wrong", "ok"], [6] * 12)


@pytest.mark.gpu
def test_a_binary_for_another_card_gives_way_to_pytorch(cache, tmp_path):
    """The compiler is made to build for an architecture that this card cannot run."""
    other = "sm_80" if torch.cuda.get_device_capability()[0] != 8 else "sm_90"
    op, x = doubling(in_blocks, space={"block": [4]}, compile_flags=[f"-arch={other}"]), torch.ones(8, device="cuda")
    with autotune.configure(allow_torch=True), pytest.warns(autotune.AutotuneWarning, match="NO_BINARY_FOR_GPU"):
        y, served = served_by(lambda: op(x))
    assert (y.tolist(), served, list(cache.glob("binaries/*.json"))) == ([2] * 8, {"torch": 1}, [])
