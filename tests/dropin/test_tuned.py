"""`@autotune.tuned` and the patched `AutoTuner`, on each style of kernel."""

import contextlib
import dataclasses
import os
import shutil
import threading

import pytest
import tilelang
import torch
from tilelang.autotuner import AutoTuner, set_autotune_inputs
from tilelang.autotuner.tuner import AutoTuneImpl
from tilelang.jit import JITImpl
from tuned_kernels import accumulator, differencer, doubler, jit, peaker, splitter, tallier, tiler

import autotune
from autotune.commands.cache.listing import list_winners
from autotune.commands.cache.prune import prune
from autotune.commands.options import CacheOptions, PruneOptions, ShowOptions
from autotune.commands.show import show
from autotune.core.workload import TensorSpec, Workload
from autotune.dropin import supply
from autotune.workers.pool import WorkerPool

AGREES = "agrees with the other configs"
SLOW, FAST, WRONG, SHORT = {"laps": 4}, {"laps": 1}, {"fault": "wrong"}, {"fault": "short"}


def double(device, configs, **options):
    return autotune.tuned(configs=configs, **options)(jit(device, out_idx=[-1])(doubler(device)))


def assert_doubles(kernel, device, n=10):
    x = torch.randn(n, device=device)
    assert torch.equal(kernel(x), 2 * x)


def test_the_majority_decides_and_the_winner_is_kept(device, folder, no_search, capfd):
    configs = [WRONG, SHORT, SLOW, FAST, *[{"fault": "hang"}] * (device == "cpu")]
    function = double(device, configs, timeout=1 if device == "cpu" else 60)
    kernel = function(10)
    assert kernel.config in ([FAST] if device == "cpu" else [FAST, SLOW])
    assert (kernel.check, kernel.ref_latency, kernel.latency > 0) == (AGREES, None, True)
    assert isinstance(kernel, tilelang.JITKernel)
    assert function(10) is function(n=10) is function.compile(10) is kernel
    assert_doubles(kernel, device)
    assert "x[i]" in kernel.get_kernel_source()
    kernel.get_profiler().assert_allclose(lambda x: 2 * x, [torch.randn(10, device=device)])
    printed = capfd.readouterr()
    assert (printed.out, AGREES in printed.err, "2 wrong" in printed.err) == ("", True, True)
    assert "reference" not in printed.err

    strided = torch.randn(20, device=device, requires_grad=True)[1::2]
    assert torch.equal(kernel(strided), 2 * strided)
    for bad, cause in [([strided[:9]], r"x must be float32\[10\], not float32\[9\]"), ([], "takes 1 inputs")]:
        with pytest.raises(autotune.ArgumentError, match=cause):
            kernel(*bad)

    def listed():
        reports = list_winners(CacheOptions(ops=["double"])).reports
        return [(each.status, each.built) for each in reports if each.key == kernel.winner.key]

    (shown,) = (each for each in show(ShowOptions(source=True), WorkerPool()) if each.key == kernel.winner.key)
    assert (shown.config, shown.check, shown.source) == (kernel.config, AGREES, kernel.get_kernel_source())
    assert {each.config["fault"] for each in shown.failures} >= {"wrong", "short"}
    assert "a kernel of no winner" in [each.reason for each in prune(PruneOptions(unused=True))]
    assert listed() == [("current", True)]

    no_search()
    assert double(device, configs)(10).config == kernel.config
    shutil.rmtree(folder / "binaries")
    assert listed() == [("current", False)]
    assert_doubles(double(device, configs)(10), device)


@pytest.mark.gpu
def test_a_kernel_follows_streams_and_graphs_and_tilelangs_profiler_times_it():
    def supply(params):
        return [torch.randn(params[0].shape, device="cuda")]

    kernel = double("cuda", [SLOW, FAST], ref_prog=lambda x: 2 * x, supply_prog=supply)(12)
    assert min(kernel.get_profiler().do_bench(), kernel.ref_latency) > 0
    x, side, graph = torch.zeros(12, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # a launch on any other stream would read the zeros
        results = [kernel(x.fill_(1))]
    results.append(kernel(x, stream=side.cuda_stream))
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        results.append(kernel(x))
    x.fill_(3)
    graph.replay()
    assert [each.unique().item() for each in results] == [2, 2, 6]


def test_a_settled_search_does_not_wait_for_its_other_builds(monkeypatch):
    def endless(n=10, laps=0):
        if laps > 1:
            threading.Event().wait()
        return doubler("cpu")(n, laps)

    monkeypatch.setattr("autotune.search.stopping.is_settled", lambda results, *_: bool(results))
    monkeypatch.setattr("autotune.workers.jobs.build._sparing", lambda *_: contextlib.nullcontext())  # as for a card
    monkeypatch.setattr("autotune.dropin.budget.chosen", {"jobs": 2})
    tuned = autotune.tuned(configs=[{"laps": laps} for laps in (1, 2, 3)], ref_prog=lambda x: 2 * x, trials=2)
    kernel = tuned(jit("cpu", out_idx=[-1])(endless))()
    assert (kernel.config, kernel.winner.search["trials"], kernel.winner.search["stop"]) == (FAST, 1, "budget")


def test_two_that_disagree_need_a_reference_or_skip_check(device):
    with pytest.raises(RuntimeError, match=r"(?s)has no majority.*give the kernel a ref_prog"):
        double(device, [WRONG, FAST])()
    with pytest.raises(RuntimeError, match="has no majority"):
        double(device, [WRONG, FAST]).with_config(laps=1)()
    assert "not shown to agree" in double(device, [WRONG, FAST], skip_check=True, ref_prog=torch.sin)().check


def test_the_reference_overrules_the_majority_even_if_it_cannot_be_sent(device):
    lock = threading.Lock()

    def reference(x):
        with lock:
            return 2 * x

    kernel = double(device, [WRONG, WRONG | FAST, SLOW], ref_prog=reference)()
    assert (kernel.config, kernel.check, kernel.ref_latency > 0) == (SLOW, "matches the reference", True)


def test_the_patched_autotuner_gives_tilelangs_result(device, no_search):
    def same_signs(ours, theirs):
        assert torch.equal(ours[0].sign(), theirs[0])

    def run(events):
        tuner = AutoTuner.from_kernel(doubler(device), [SHORT, SLOW | {"pass_configs": {"tl.disable_tma_lower": True}}])
        tuner.set_compile_args(out_idx=[-1], target="c" if device == "cpu" else "cuda")
        tuner.set_profile_args(ref_prog=torch.sign, manual_check_prog=same_signs)
        return tuner.run(warmup=1, rep=1, use_pipeline=True, on_trial=events.append)

    theirs = AutoTuner.run
    with autotune.patch_tilelang():
        assert tilelang.autotune is tilelang.autotuner.autotune is autotune.tuned
        result = run(events := [])
        no_search()
        assert run(later := []).latency == result.latency == result.kernel.latency
    assert AutoTuner.run is theirs
    assert result.config == SLOW | {"pass_configs": {"tl.disable_tma_lower": True}}
    assert (result.ref_latency > 0, result.libcode) == (True, result.kernel.get_kernel_source())
    assert {each["index"]: each["status"] for each in events} == {0: "benchmark_error", 1: "ok"}
    assert [each["status"] for each in later] == ["cache_hit"]
    assert_doubles(result.kernel, device)


def test_an_eager_kernel_is_tuned_on_its_call_and_updates_it_once(device, no_search):
    configs = [{"laps": 0, "sign": -1}, SLOW, FAST]
    function = tilelang.autotune(configs=configs)(accumulator(device))  # before the patch
    total, x = torch.zeros(2, 6, device=device)  # as in a warm-up, and on these every config agrees
    index = torch.tensor([5, 0, 1, 1, 3, 2], dtype=torch.int32, device=device)
    with autotune.patch_tilelang():
        assert not function(total, x, index, 0.0).any()
        no_search()
        x, expected = torch.randn_like(x), total.clone()
        for factor in (0.5, 4.0):
            assert torch.equal(function(total, x, factor=factor, index=index), expected)
            expected += x[index] * factor
        assert torch.equal(total, expected)
        assert "sign" not in function.compile(total, x, index, 1.0).config


def test_seeded_knobs_are_tuned_and_other_unspecialised_arguments_reuse_the_config(device, no_search):
    function = double(device, [SLOW, FAST], do_not_specialize=["laps", "n"])
    first = function(laps=4)
    assert first.config == FAST or device == "cuda"
    no_search()
    assert function(laps=7) is first
    assert function(7, 4).config == first.config
    assert_doubles(function(7, 4), device, 7)


def test_an_unspecialised_argument_that_only_the_winner_reads_is_not_stale(device):
    def choosing(n=10, laps=0, hidden=""):
        return doubler(device)(n, laps, "" if laps == 4 else hidden)

    jitted = jit(device, out_idx=[-1])(choosing)
    jitted.mode = "lazy"
    function = autotune.tuned(configs=[SLOW, FAST], do_not_specialize="hidden", skip_check=True)(jitted)
    first, second = function(hidden=""), function(hidden="wrong")
    x = torch.ones(10, device=device)
    assert torch.equal(second(x), x * (3 if first.config == FAST else 2))


def test_a_library_may_subclass_the_tuned_function(device):
    """As TileOPs does, which also gives each knob a value so that TileLang can bind the call."""

    @dataclasses.dataclass
    class Keyed(AutoTuneImpl):
        key: str = ""

    with autotune.patch_tilelang():
        made = tilelang.autotuner.autotune(configs=[SLOW, FAST], do_not_specialize=["laps"])
        function = made(jit(device, out_idx=[-1])(doubler(device)))
        fields = {each.name: getattr(function, each.name) for each in dataclasses.fields(AutoTuneImpl)}
        kernel = Keyed(**fields, key="supplier")(laps=4)
    assert (kernel.check, kernel.latency > 0) == (AGREES, True)
    assert kernel.config == FAST or device == "cuda"


def test_pointers_and_a_size_that_occurs_only_inside_another(device):
    x, y = torch.randn(7, device=device), torch.empty(6, device=device)
    with set_autotune_inputs(x, y, 6):
        kernel = autotune.tuned(configs={"unroll": [1, 2]})(differencer(device))()
    kernel(x, y, 6)
    assert kernel.check == AGREES
    assert torch.equal(y, x.diff() + 3)
    for inputs, cause in [((x, y, 9), r"y must be float32\[9\]"), ((x[:6], y, 6), r"x must be float32\[5\]")]:
        with pytest.raises(autotune.ArgumentError, match=cause):
            kernel(*inputs)


def test_a_knob_from_the_caller_goes_to_tilelangs_own_jit(monkeypatch, no_search):
    function = double("cpu", [SLOW, FAST])
    monkeypatch.setattr(JITImpl, "compile", lambda jit, *args, **kwargs: (jit.target, args, kwargs))
    no_search()
    assert (function(10, 0), function(laps=2)) == (("c", (10, 0), {}), ("c", (), {"laps": 2}))
    eager, x = autotune.tuned(configs=[SLOW, FAST])(accumulator("cpu")), torch.ones(6)
    eager.jit_impl.target = None
    assert eager.compile(x, x, x.int(), 1.0, laps=1)[0] == "c"


def test_a_new_dynamic_size_is_checked_before_it_is_served(device, no_search):
    function = autotune.tuned(configs=[{"block": 12}, SLOW])(tiler(device))
    with pytest.raises(ValueError, match="x has a dynamic size, so give it inputs with set_autotune_inputs"):
        function()
    with set_autotune_inputs(torch.randn(24, device=device)):
        kernel = function()
    assert kernel.config == {"block": 12} or device == "cuda"
    no_search()
    for n in (24, 16, 19):  # 16 has more factors of two, and lacks the three
        x = torch.randn(n, device=device)
        assert torch.equal(kernel(x), -x)


def test_configs_are_compared_though_a_knob_sizes_their_workspace(device, capfd):
    def supply(params):
        """On these, the config that skips a part would pass."""
        return [torch.zeros(each.shape, dtype=each.torch_dtype(), device=device) for each in params]

    configs = [{"parts": 2, "skipped": 1}, {"parts": 3} | SLOW, {"parts": 4} | FAST]
    function = autotune.tuned(configs=lambda: configs, supply_prog=supply)(splitter(device))
    kernel = function()
    assert kernel.check == AGREES
    assert "1 failed (1 wrong)" in capfd.readouterr().err
    assert kernel.config in (configs[2:] if device == "cpu" else configs[1:])
    x, sums, out = (torch.randn(size, device=device) for size in (12, kernel.config["parts"], 1))
    assert kernel(x, sums, out) == []
    torch.testing.assert_close(out[0], x.sum())
    with pytest.raises(autotune.BuildError, match="disagrees with the other configs"):
        function.with_config(**configs[0])()
    assert function.with_config(parts=6)().check == "had no other config to be compared with"


def test_a_fault_that_the_given_values_hide_does_not_win(no_search):
    function, x = autotune.tuned(configs=[{"floor": 0.0}, SLOW, FAST])(peaker("cpu")), torch.rand(32, 2)
    with set_autotune_inputs(x):
        kernel = function()
        no_search()
        with pytest.raises(autotune.BuildError, match="disagrees with the other configs on the typical inputs"):
            function.with_config(floor=0.0)()
    assert torch.equal(kernel(-x), (-x).amax(1))


@pytest.mark.parametrize(
    "options",
    [
        {"supply_prog": lambda _: [torch.rand(32, 2)]},
        {"supply_type": tilelang.TensorSupplyType.One},
    ],
)
def test_nor_does_it_with_a_reference(options):
    configs = [{"floor": 0.0}, SLOW]
    assert autotune.tuned(configs=configs, ref_prog=lambda x: x.amax(1), **options)(peaker("cpu"))().config == SLOW


@pytest.mark.parametrize("is_sent", [False, True])
def test_nor_with_a_reference_that_runs_only_in_the_caller(is_sent):
    caller, lock = os.getpid(), is_sent or threading.Lock()

    def reference(x):
        assert lock
        assert os.getpid() == caller
        return x.amax(1)

    options = {"supply_prog": lambda _: [torch.linspace(1, 2, 64).view(32, 2)]} if is_sent else {}
    function = autotune.tuned(configs=[{"floor": 0.0}, {"floor": -0.0}, SLOW], ref_prog=reference, **options)
    state = torch.get_rng_state()
    kernel = function(peaker("cpu"))()
    assert (kernel.config, kernel.check, kernel.winner.kept) == (SLOW, "matches the reference", "none")
    assert torch.equal(torch.get_rng_state(), state)


def test_a_reference_may_refuse_the_generated_cases_that_its_author_did_not_ask_for():
    def reference(x):
        assert x.min() >= 0
        return x.amax(1)

    function = autotune.tuned(configs=[SLOW, FAST], ref_prog=reference, supply_type=tilelang.TensorSupplyType.One)
    assert function(peaker("cpu"))().config == FAST


def test_what_a_reference_leaves_out_is_put_to_the_vote_unless_it_may_be_a_workspace(capfd):
    def tally(*configs):
        return autotune.tuned(configs=configs, ref_prog=lambda x, *_: (x, None))(tallier())

    function = tally(*({"fault": each} for each in ("total", "squares", "sums")), SLOW, {"laps": 3}, FAST)
    assert (function().config, function().check) == (FAST, "matches the reference")
    assert "3 failed (3 wrong)" in capfd.readouterr().err
    with pytest.raises(autotune.BuildError, match=r"disagrees with the other configs.*total differs"):
        function.with_config(fault="total")()
    assert "not shown to agree" in tally({"fault": "sums"}, FAST)().check


def test_a_generator_of_configs_serves_every_call():
    function = double("cpu", (each for each in (SLOW, FAST)))
    assert function(10).config == function(n=10, fault="").config == FAST
    tuner = AutoTuner.from_kernel(doubler("cpu"), iter([SLOW, FAST])).set_compile_args(out_idx=[-1], target="c")
    with autotune.patch_tilelang():
        assert tuner.run().config == tuner.run().config == FAST


def test_generated_values_have_a_case_in_which_a_maximum_is_below_zero():
    workload = Workload("peak", {"x": TensorSpec((4, 1000), "float16"), "w": TensorSpec((1000,), "float16")})
    values = supply.draw("Auto", supply.BELOW_ZERO, torch.device("cpu"), workload)
    assert values["x"].max() <= -0.25 < 0 < values["w"].max()
    values = supply.draw("Auto", supply.BELOW_ZERO, torch.device("cpu"), workload, written=["x"])
    assert values["w"].max() <= -0.25 < 0 < values["x"].max()


def test_a_tight_tolerance_holds_only_on_its_authors_values():
    def reference(x):
        return x.amax(1) * torch.where(x.amax(1) < 0, 1.001, 1)

    function = autotune.tuned(configs=[{"floor": 0.0}, SLOW], ref_prog=reference, rtol=0, atol=1e-9)(peaker("cpu"))
    with set_autotune_inputs(torch.rand(32, 2)):
        kernel = function()
    assert (kernel.config, kernel.winner.kept) == (SLOW, "none")


@pytest.mark.parametrize("options", [{}, {"ref_prog": lambda x: x.amin(1)}])
def test_zeros_alone_never_settle_what_random_floats_have_put_in_doubt(options):
    function = autotune.tuned(configs=[{"floor": 0.0}, FAST], **options)(peaker("cpu"))
    with set_autotune_inputs(torch.zeros(32, 2)), pytest.raises(RuntimeError, match="first float input is a constant"):
        function()


def test_random_floats_that_magnify_rounding_condemn_no_config(capfd):
    function = autotune.tuned(configs=[SLOW, {"laps": 3}, {"last_bit": True}])(peaker("cpu"))
    with set_autotune_inputs(torch.rand(32, 2)):
        assert function(rounds=60).config == {"last_bit": True}
    assert "failed" not in capfd.readouterr().err


def test_nor_does_the_case_that_is_added_to_generated_values():
    function = autotune.tuned(configs=[SLOW, {"last_bit": True}])(peaker("cpu"))
    assert function(rounds=60, below=-1.0).config == {"last_bit": True}  # only that case has values below -1


@pytest.mark.parametrize(
    ("options", "compiling", "cause"),
    [
        ({"configs": []}, {}, "configs has nothing to tune"),
        ({"configs": [4]}, {}, "must be a dict of knobs"),
        ({"configs": [{"lap": 1}]}, {}, "takes no 'lap'; did you mean 'laps'"),
        ({"configs": [{"lap": 1}]}, {}, "nap is not serializable"),  # TileOPs then keeps its default config
        ({"rtol": -1}, {}, "rtol must be a number"),
        ({"trials": 0}, {}, "trials"),
        ({"ref_prog": 3}, {}, "ref_prog must be a function"),
        ({"ref_prog": lambda x: (x, x)}, {}, "ref_prog gives 2 results, and the kernel has 1"),
        ({"ref_prog": lambda x: x[1:]}, {}, r"ref_prog gives y the shape \[9\]"),
        ({"supply_prog": lambda params: []}, {}, r"takes 1 inputs \(x\), but 0 are given"),
        ({"supply_prog": lambda params: [torch.ones(3)]}, {}, r"x must be float32\[10\]"),
        ({"manual_check_prog": threading.Lock().acquire}, {}, "cannot honour this manual_check_prog"),
        ({}, {"out_idx": [2]}, "out_idx is"),
        ({}, {"target": "metal"}, "cannot honour target"),
        ({}, {"execution_backend": "torch"}, "cannot honour execution_backend"),
        ({}, {"target_host": "stackvm"}, "cannot honour target_host"),
    ],
)
def test_bad_input_is_refused_before_any_search(options, compiling, cause, monkeypatch):
    monkeypatch.setattr("autotune.tuning.run.Run.execute", lambda *_, **__: pytest.fail("it searched"))
    function = tilelang.jit(**{"target": "c", "out_idx": -1} | compiling)(doubler("cpu"))
    with pytest.raises(autotune.AutotuneError, match=cause):
        autotune.tuned(**{"configs": [{"laps": 9}]} | options)(function)()
