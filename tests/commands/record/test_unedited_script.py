"""`autotune record` on scripts that know nothing of autotune. A run imports PyTorch, so each shows several things."""

import re
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest
from helpers import cli, entries
from torch.autograd import DeviceType

from autotune.commands.record.attribution import MARK, attribute
from autotune.commands.record.share import FIRST_STEP, PART, STEP, Share, describe_shares

MODEL = """
import copy, os, pickle, sys, torch
from torch import nn
torch.manual_seed(0)

def block(channels):
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())

def images(channels):
    return torch.randn(2, channels, 4, 4)
"""


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(code, *flags, launcher=(sys.executable,)):
        (tmp_path / "train.py").write_text(MODEL + textwrap.dedent(code))
        return cli("record", *flags, "--", *launcher, "train.py", AUTOTUNE_CACHE_DIR=str(tmp_path / "cache"))

    return run


def calls():
    """By op and the second dimension of its first tensor, which tells the tests' models apart."""
    found = entries("workloads.yaml")
    return {(each.op.name, next(iter(each.workload.present.values())).shape[1]): each.calls for each in found}


def test_a_script_is_patched_and_fused_and_keeps_its_results_output_and_status(record):
    done = record(
        """
        model = nn.Sequential(nn.Conv2d(3, 5, 1, bias=False), *block(5), nn.Flatten(), nn.Dropout(), nn.Linear(80, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            loss = nn.MSELoss()(model(images(3)), torch.ones(2, 2))
            loss.backward()
            optimizer.step()
            print(f"{loss:.4f}", torch.rand(1), torch.autograd._profiler_enabled())
        print(model, model._compiled_call_impl, b"autotune" in pickle.dumps(model), file=sys.stderr)
        print(torch.jit.script(model.eval())(images(3)).shape, type(copy.deepcopy(model)[1]) is nn.BatchNorm2d)
        sys.exit(5)
        """
    )
    plain = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (5, plain.stdout)
    assert done.stderr.startswith(plain.stderr + "recorded "), done.stderr
    expected = {("conv2d", 3), ("batch_norm_relu", 5), ("batch_norm_relu_backward", 5), ("linear", 80)}
    assert {name: count for name, count in calls().items() if name in expected} == dict.fromkeys(expected, 3)
    share = re.search(r"these ops cover (\d+)% of the [\d.]+ ms of CPU time in a step: .*conv2d", done.stderr)
    assert 0 < int(share[1]) < 100
    assert f"autotune run --patch -- {sys.executable} train.py\n" in done.stderr


def test_every_model_is_found_however_it_is_made_and_called(record):
    done = record(
        """
        @torch.compile(backend="eager", fullgraph=True)
        def compiled(model, x):
            return model(x)

        torch.compiler.reset()
        with torch.profiler.profile() as own:
            first = block(1)
            first(images(1))
        assert "aten::native_batch_norm" in {event.name for event in own.events()}
        copy.deepcopy(first)(images(1))
        compiled(block(2), images(2))
        torch.compile(block(3), backend="eager", fullgraph=True)(images(3))
        lazy = nn.Sequential(nn.LazyBatchNorm2d(), nn.ReLU())
        lazy(images(4)), lazy(images(4))
        first.append(nn.Conv2d(1, 5, 1))(images(1))
        traced = torch.fx.symbolic_trace(block(6))

        class Unhashable(nn.Sequential):
            __hash__ = None

        nn.Sequential(Unhashable(block(8)))(images(8))
        if os.fork() == 0:
            nn.Linear(7, 2)(torch.ones(1, 7))
            os._exit(0)
        os.wait()
        """
    )
    assert done.returncode == 0, done.stderr
    fused = {("batch_norm_relu", channels): 3 if channels == 1 else 1 for channels in (1, 2, 3, 4, 8)}
    assert calls() == {**fused, ("conv2d", 1): 1, ("linear", 7): 1}
    assert "was not measured, since the program runs a profiler of its own" in done.stderr


def test_a_script_that_calls_patch_keeps_its_choices_and_a_profile_is_cut_short(record):
    done = record(
        """
        import time, autotune
        model = nn.Sequential(*block(2), nn.Conv2d(2, 2, 1))
        model(images(2))
        give_up = time.monotonic() + 60
        while torch.autograd._profiler_enabled():
            assert time.monotonic() < give_up
        autotune.patch(model, only=nn.BatchNorm2d)
        for _ in range(100):
            model(images(2)), block(3)(images(3))
        """,
        "--steps=4",
    )
    assert done.returncode == 0, done.stderr
    assert calls() == {("batch_norm_relu", 2): 1, ("conv2d", 2): 1, ("batch_norm", 2): 3}
    assert "--patch" not in done.stderr


def test_no_patch_leaves_the_models_alone(record):
    done = record("block(2)(images(2))", "--no-patch")
    assert (done.returncode, "no op of autotune was called" in done.stderr) == (0, True)


def test_run_gives_the_models_calls_to_our_ops(device):
    code = f"""
        model, x = block(2).to("{device}"), images(2).to("{device}")
        torch.testing.assert_close(model(x), nn.functional.batch_norm(x, None, None, training=True).relu())
        import autotune
        print(autotune.stats()["torch"], vars(model)["_compiled_call_impl"])
    """
    done = cli("run", "--patch", "--", sys.executable, "-c", MODEL + textwrap.dedent(code), AUTOTUNE_ON_MISS="torch")
    assert (done.returncode, done.stdout) == (0, "1 None\n"), done.stderr


def test_what_a_script_does_with_a_model_that_run_has_patched():
    code = """
        model = nn.Sequential(*block(2), nn.Identity(), nn.Linear(4, 4)).eval()
        expected = model(x := images(2))
        print(type(model[0]) is nn.BatchNorm2d, b"autotune" in pickle.dumps(model[:2]))
        torch.testing.assert_close(torch.jit.script(model)(x), expected)  # Identity has no annotations of its own

        def transform(batch):
            (layer := nn.Linear(4, 4))(batch[0])
            return type(layer) is nn.Linear

        print(*torch.utils.data.DataLoader([x], num_workers=1, collate_fn=transform, multiprocessing_context="fork"))
    """
    done = cli("run", "--patch", "--", sys.executable, "-c", MODEL + textwrap.dedent(code), AUTOTUNE_ON_MISS="torch")
    assert (done.returncode, done.stdout) == (0, "False False\nTrue\n"), done.stderr


def test_the_ranks_of_an_endless_script_are_stopped_recorded_and_tuned(record):
    done = record(
        """
        model = nn.BatchNorm1d(2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if os.fork():
            os.wait()
        while True:
            with torch.no_grad():
                model(torch.ones(4, 2)), model(torch.ones(4, 2))
            optimizer.step()
        """,
        "--steps=2",
        "--time-limit=0.001",
        launcher=("sh", "-c", f'"{sys.executable}" "$0" && true'),
    )
    assert done.returncode == 0, done.stderr
    assert calls() == {("batch_norm", 2): 8}
    assert "the time limit came before" in done.stdout


def event(name, start, end, number=0, linked=0, thread=1, on_card=False):
    facts = {"name": name, "start_ns": start, "end_ns": end, "duration_ns": end - start, "start_thread_id": thread}
    facts |= {"correlation_id": number, "linked_correlation_id": linked, "is_user_annotation": name.startswith(MARK)}
    facts["device_type"] = DeviceType.CUDA if on_card else DeviceType.CPU
    return SimpleNamespace(**{key: lambda value=value: value for key, value in facts.items()})


def test_time_goes_to_the_op_that_caused_it():
    on_host = [
        event(MARK + "linear", 0, 100, 1),
        event("aten::linear", 10, 50, 2),
        event("aten::addmm", 20, 40, 3),
        event("cudaLaunchKernel", 25, 30, 4, linked=3),
        event("aten::gelu", 110, 130, 4),
        event("aten::add", 60, 65, 5, thread=2),
    ]
    assert attribute(on_host, "cpu") == (65, {"linear": 40})
    kernels = [("gemm", 3, 700), ("gelu", 4, 200), ("add", 5, 60), ("from a graph", 0, 40), (MARK + "linear", 1, 700)]
    on_card = [event(name, 1000, 1000 + time, linked=linked, on_card=True) for name, linked, time in kernels]
    assert attribute([*on_card, *on_host], "cuda") == (1000, {"linear": 700})


def test_the_ranks_best_profiles_are_added_up(tmp_path, monkeypatch):
    shares = [Share("cuda", FIRST_STEP, 10**9, {"mm": 1}), Share("cuda", PART, 5), Share(obstacle="of a reason")]
    shares += [Share("cuda", STEP, 3 * 10**6, {"mm": 10**6}), Share("cuda", STEP, 10**6, {"conv2d": 4 * 10**5})]
    for process, share in enumerate(shares):
        monkeypatch.setattr("os.getpid", lambda process=process: process)
        share.note([str(tmp_path)])
    assert describe_shares(tmp_path) == ["these ops cover 35% of the 2.0 ms of GPU time in a step: mm 25%, conv2d 10%"]


@pytest.mark.gpu
def test_the_share_is_of_the_cards_time(record):
    done = record(
        """
        layer, x = nn.Linear(4096, 4096).cuda(), torch.randn(4096, 4096, device="cuda")
        with torch.no_grad():
            for _ in range(3):
                layer(x), torch.addmm(layer.bias, x, layer.weight.t())
        """
    )
    share = re.search(r"these ops cover (\d+)% of the .* GPU time in a step: linear", done.stderr)
    assert 40 <= int(share[1]) <= 60, done.stderr
