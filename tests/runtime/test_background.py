"""A layer's call does not wait for its kernel: PyTorch serves while that is built and checked in the background."""

import copy
import os
import shutil
import socket
import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import H100, SUPPORT, entries, python, served_by, wait_until, write_manifest
from small_kernels import doubling, mapped
from stored_winners import store_winner
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import autotune
from autotune import ops
from autotune.core.device import choose
from autotune.core.workload import TensorSpec, digest
from autotune.runtime import build_limit, dispatch, notices
from autotune.runtime.background import jobs
from autotune.store.binaries import Binaries
from autotune.workers import background, room
from autotune.workers.jobs import background as in_worker
from autotune.workers.jobs.prove import prove_for_call


@pytest.fixture(autouse=True)
def cache(cache):
    if torch.cuda.is_initialized():  # or what an earlier test has used would seem to leave no room for a check
        torch.cuda.reset_peak_memory_stats()
        room._of_card.cache_clear()
    with autotune.configure(allow_torch=True):
        yield cache
        autotune.wait()


@contextmanager
def held_up(cache):
    """As by another rank, whose turn it is."""
    with Binaries(cache).lock(f"background-{digest(socket.gethostname())}"):
        yield


def in_blocks(x, block=1):
    return mapped(x, lambda value: 2 * value, block)


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "autotune"]


def differentiable_doubling(block=4):
    """It saves its input and PyTorch's product does not. Its backward op is one of its own."""
    template = autotune.Template(in_blocks, space={"block": [block]})
    back = autotune.op(template, name="back")(lambda x: 2 * x)
    return autotune.op(template, name="forth", backward=lambda grad_out, x: {"x": back(grad_out.contiguous())})(
        lambda x: 2 * x
    ), back


def test_one_step_and_a_wait_leave_the_next_step_to_the_kernels(device, cache, caplog):
    reference = torch.nn.BatchNorm2d(4).to(device)
    layer, x = autotune.patch(copy.deepcopy(reference)), torch.randn(2, 4, 3, 3, device=device)
    weights = torch.randn(3, device=device)

    def step(model):
        given = x.clone().requires_grad_()
        out = model(given)
        out.backward(weights.expand_as(out))  # not the layout of the output
        return out, given.grad, model.running_var

    before = autotune.stats(detailed=True)["torch_while_building"]
    with held_up(cache):
        results, served = served_by(partial(step, layer))
        assert_close(results, step(reference), rtol=0, atol=0)
        assert served == {"torch": 1}
        assert autotune.stats(detailed=True)["torch_while_building"] == before + 1
        arguments = (x, layer.running_mean, layer.running_var, layer.weight, layer.bias, True)
        choice, direct = (autotune.explain(each, *arguments) for each in (ops.batch_norm.nowait, ops.batch_norm))
        assert (choice.source, direct.source) == ("torch", "default")
        assert all("is being built and checked in the background" in each.reason for each in (choice, direct))
        assert len(said(caplog)) == 1
    autotune.wait()
    told = [each for each in said(caplog) if "waiting for" not in each]
    assert ["PyTorch serves until" in told[0], "are done" in told[1], len(told)] == [True, True, 2]
    assert autotune.explain(ops.batch_norm.nowait, *arguments).source == "default"
    caplog.clear()
    for _ in range(2):  # and then as a new process would
        results, served = served_by(partial(step, layer))
        assert_close(results, step(reference), rtol=1e-4, atol=1e-4)
        assert (served, said(caplog), jobs.under_way()) == ({"default": 2}, [], [])
        dispatch.forget_plans()


def test_a_backward_op_does_not_wait_where_the_forward_kernel_is_ready_and_is_replayed_once_its_own_is(cache):
    (_, back), x, runs = differentiable_doubling(), torch.randn(8, requires_grad=True), []

    def backward(grad_out):
        runs.append(None)
        return {"x": back(grad_out.contiguous())}

    forth = autotune.op(*back.definition.templates, name="pure", backward=backward, pure_backward=True)(lambda x: 2 * x)

    def three_steps():
        runs.clear()
        return served_by(lambda: [forth.nowait(x).sum().backward() for _ in range(3)])[1], len(runs)

    with autotune.configure(allow_native=True):
        forth.nowait(x.detach()), autotune.wait()
        with held_up(cache):
            assert three_steps()[0] == {"default": 3, "torch": 3}
        autotune.wait()
        assert [three_steps(), three_steps()] == [({"default": 6}, 2), ({"default": 6}, 0)]
    assert x.grad.tolist() == [18] * 8


def test_a_backward_that_needs_values_is_run_to_find_its_ops(cache):
    (_, back), x = differentiable_doubling(), torch.randn(8, requires_grad=True)
    declare = autotune.op(
        *back.definition.templates, name="reads", backward=lambda grad_out: {"x": back(grad_out * float(grad_out[0]))}
    )
    op = declare(lambda x: 2 * x)
    with held_up(cache):
        assert served_by(lambda: op.nowait(x).sum().backward())[1] == {"torch": 2}
    autotune.wait()
    assert served_by(lambda: op.nowait(x).sum().backward())[1] == {"default": 2}


@pytest.mark.filterwarnings("ignore:PyTorch is serving calls")
@pytest.mark.parametrize(("block", "source"), [(4, "default"), (8, "torch")])
def test_a_build_may_end_between_the_passes_of_a_checkpoint(block, source, cache):
    (forth, _), x = differentiable_doubling(block), torch.randn(12, requires_grad=True)
    with held_up(cache):
        out = checkpoint(lambda x: forth.nowait(x).sin(), x, use_reentrant=False)
    autotune.wait()
    assert served_by(out.sum().backward)[1][source] >= 1
    assert_close(x.grad, 2 * (2 * x).cos())


def test_a_config_that_fails_gives_way_to_the_next(device, caplog):
    op, x = doubling(in_blocks, space={"block": [8, 4]}), torch.randn(12, device=device)

    def is_served():
        out, served = served_by(lambda: op.nowait(x))
        assert_close(out, 2 * x)
        return served == {"default": 1}

    wait_until(is_served)
    assert "{'block': 8} is passed over, since it failed its check" in autotune.explain(op.nowait, x).reason
    assert len(said(caplog)) == 2


def test_pytorch_stays_if_no_config_builds_or_passes():
    def kernel(x, block):
        assert block != 1, "not this one"
        return in_blocks(x, block)

    op, x = doubling(kernel, space={"block": [1, 8]}), torch.randn(12)
    op.nowait(x)
    with pytest.warns(autotune.AutotuneWarning, match="in place of a kernel.*not this one"):
        autotune.wait()
    assert (served_by(lambda: op.nowait(x))[1], jobs.under_way()) == ({"torch": 1}, [])


def test_a_winner_that_came_without_binaries_is_not_traced_by_the_call(cache, tmp_path, monkeypatch):
    (entry,) = entries(write_manifest(tmp_path, "neg", {"input_shape": [8], "dtypes": ["float32"]}))
    device, x = choose("cpu"), torch.randn(8)
    store_winner(cache, entry, device, entry.op.default_config(entry.workload, device), torch_us=1e3)
    shutil.rmtree(cache / "programs")
    monkeypatch.setattr("autotune.backends.elaborate.trace", None)
    assert served_by(lambda: ops.neg.nowait(x))[1] == {"torch": 1}
    autotune.wait()
    assert served_by(lambda: ops.neg.nowait(x))[1] == {"exact": 1}


def test_a_cache_that_cannot_be_written_still_gets_its_kernels(tmp_path):
    (tmp_path / "file").touch()
    op, x = doubling(in_blocks), torch.randn(8)
    with autotune.configure(cache_dir=tmp_path / "file" / "cache"):
        with pytest.warns(autotune.AutotuneWarning, match="cannot write"):
            assert served_by(lambda: op.nowait(x))[1] == {"torch": 1}
        autotune.wait()
        assert served_by(lambda: op.nowait(x))[1] == {"default": 1}


def test_the_limit_on_builds_holds_across_both_kinds_of_call(monkeypatch):
    monkeypatch.setattr(build_limit, "PER_OP", 1)
    op = doubling(in_blocks)
    op.nowait(torch.ones(8))
    with pytest.warns(autotune.AutotuneWarning, match="limit on builds"):
        assert served_by(lambda: [op.nowait(torch.ones(9)), op(torch.ones(10))])[1] == {"torch": 2}
    assert len(jobs.under_way()) == 1


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("case", ["direct", "deterministic", "no torch"])
def test_other_calls_wait_and_say_what_for(case, cache, caplog, monkeypatch):
    monkeypatch.setattr(notices, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(notices, "_thread", threading.local())
    op, x, served = doubling(in_blocks), torch.randn(8), []
    call = threading.Thread(
        target=lambda: served.append(served_by(partial(op if case == "direct" else op.nowait, x))[1])
    )
    with deterministic() if case == "deterministic" else autotune.configure(allow_torch=case == "direct"):
        with held_up(cache):
            with autotune.configure(allow_torch=True), monkeypatch.context() as patch:
                patch.setattr(dispatch.stand_in, "may_stand_in", lambda active: True)
                assert served_by(lambda: op.nowait(x))[1] == {"torch": 1}
            call.start()
            wait_until(lambda: any("waiting for the kernel of doubled(x: float32[8])" in each for each in said(caplog)))
            assert not served
        call.join()
    assert (served, len(list(cache.glob("proofs/*/*")))) == ([{"default": 1}], 1)


def test_a_route_keeps_the_variant(cache):
    x, weight = torch.randn(2, 5, 5), torch.randn(3, 2, 3, 3, requires_grad=True)
    seen = []
    wrapper = partial(lambda op, x: seen.append(op) or x, ops.conv2d)
    routed = autotune.op(autotune.Template(in_blocks), name="routed", route=lambda x: (wrapper, {"x": x}))(lambda x: x)
    for variant in (routed, routed.nowait, routed.tuning):
        variant(x)
    assert seen == [ops.conv2d, ops.conv2d.nowait, ops.conv2d.tuning]
    assert_close(ops.conv2d.nowait(x, weight), torch.conv2d(x, weight))


def test_a_check_that_the_program_has_no_memory_to_spare_for_is_left_until_wait(caplog, monkeypatch):
    full = mock.Mock(is_steady=True, fits=lambda task: False)
    monkeypatch.setattr(background, "room_on", lambda device: full)
    monkeypatch.setattr(jobs, "_has_parked", False)
    op, x = doubling(in_blocks), torch.randn(8)
    op.nowait(x)
    wait_until(lambda: "until you call autotune.wait()" in said(caplog)[-1])
    assert "more memory" in autotune.explain(op.nowait, x).reason
    assert served_by(lambda: op.nowait(x))[1] == {"torch": 1}
    autotune.wait()
    assert served_by(lambda: op.nowait(x))[1] == {"default": 1}


def test_a_check_gets_half_of_the_memory_that_the_program_has_never_used(monkeypatch):
    gib, now, peak = 1 << 30, [0.0], [20 << 30]
    monkeypatch.setattr(room, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (60 * gib, 80 * gib))  # others have 10 GiB
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 10 * gib)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda index: peak[0])
    card, seen = room.Room(0), []
    for now[0], peak[0] in ((1, 20 * gib), (3, 20 * gib), (4, 60 * gib), (6, 60 * gib)):
        card.look()
        workload = SimpleNamespace(present={"x": TensorSpec((gib,), "uint8")})
        seen.append(
            (card.is_steady, card.spare_bytes // gib, card.fits(SimpleNamespace(workload=workload, outputs={})))
        )
    assert seen == [(False, 24, True), (True, 24, True), (False, 4, False), (True, 4, False)]


@pytest.mark.parametrize(
    ("job", "free", "stays"),
    [(partial(in_worker.check, most_bytes=None), 20, True), (prove_for_call, 20, False), (prove_for_call, 60, True)],
)
def test_on_a_full_card_one_worker_does_all_the_checks_in_the_background(job, free, stays, monkeypatch):
    """A new one would start CUDA for each kernel, which takes seconds."""
    monkeypatch.setattr("autotune.workers.jobs.prove.warm_up", mock.Mock())
    monkeypatch.setattr(in_worker, "device_lock", mock.MagicMock())
    monkeypatch.setattr(torch, "cuda", mock.Mock(mem_get_info=lambda: (free << 30, 80 << 30)))
    report = mock.Mock(sound=True)
    job(report, mock.Mock(device=H100, open=mock.Mock(return_value=None)), mock.Mock())
    monkeypatch.undo()
    assert report.sound is stays


def test_a_compiled_layer_does_not_wait(cache):
    (forth, _), x = differentiable_doubling(), torch.randn(8, requires_grad=True)
    compiled = torch.compile(lambda x: forth.nowait(x), backend="aot_eager", fullgraph=True)
    with held_up(cache):
        assert served_by(lambda: compiled(x).sum().backward())[1] == {"torch": 2}
    autotune.wait()
    assert served_by(lambda: compiled(x).sum().backward())[1] == {"default": 2}
    assert x.grad.tolist() == [4] * 8


def test_ranks_share_builds_and_no_end_of_a_process_leaves_anything_behind(tmp_path):
    (tmp_path / "temporary").mkdir()
    found = python(SUPPORT / "background_processes.py", tmp_path, TMPDIR=str(tmp_path / "temporary"))
    assert found.pop("ranks") == {"served": [2] * 8, "compiler runs": 1, "libraries": 1, "imported TileLang": 0}
    assert found.pop("niceness") >= max(os.getpriority(os.PRIO_PROCESS, 0), 10)
    assert found == {"exit": [], "Ctrl-C in wait": [], "SIGKILL at once": [], "SIGKILL beside a fork": []}


@pytest.mark.gpu
def test_a_capture_waits_for_its_kernels_so_that_the_graph_holds_them():
    op, x, graph = doubling(in_blocks), torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    assert served_by(lambda: op.nowait(x))[1] == {"torch": 1}
    with torch.cuda.graph(graph):
        out, served = served_by(lambda: op.nowait(x))
    x.fill_(3), graph.replay()
    assert (served, out.tolist()) == ({"default": 1}, [6] * 8)


@pytest.mark.gpu
def test_a_check_in_the_background_does_not_spoil_a_capture():
    op, x, graph = doubling(in_blocks), torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    op.nowait(x)
    with torch.cuda.graph(graph):
        out = x + 1
        wait_until(lambda: not jobs.under_way())
    graph.replay()
    assert (out.tolist(), served_by(lambda: op.nowait(x))[1]) == ([2] * 8, {"default": 1})
