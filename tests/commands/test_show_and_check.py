"""`autotune show`, `autotune check`, and what a failed tuning run says."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from enum import Enum

import pytest
import torch
from helpers import H100, SUPPORT, entries, logged_trials, tune, workload_of, write_manifest
from in_process import run
from small_kernels import mapped
from stored_winners import store_winner

import autotune
from autotune.commands import failures
from autotune.core.architectures import typical_card
from autotune.core.device import choose
from autotune.core.workload import TensorSpec
from autotune.definition.modes import MODES

GOOD = {"block": 4, "mark": 1, "fault": "none"}


def manifest_of(folder, *faults, source="marked_op.py", **space):
    space = {"block": [4], "mark": [1], "fault": list(faults)} | space
    return write_manifest(folder, "marked", {"x_shape": [64]}, imports=[source], space=space)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """In a folder whose name would break a line that did not quote it."""
    folder = tmp_path_factory.mktemp("it's here")
    source = shutil.copy(SUPPORT / "marked_op.py", folder / "my ops.py")
    manifest = manifest_of(folder, "none", "wrong", "raises", "does_not_compile", source=source)
    assert tune(manifest, cache_dir=folder / "cache")[0].failures == {"wrong": 1, "build": 2}
    return manifest, "--cache-dir", folder / "cache"


def by_fault(workload):
    return {each["config"]["fault"]: each for each in workload["failures"]}


def test_show_has_the_winner_its_source_and_each_whole_failure(tuned):
    (shown,) = run("show", *tuned, "--json", "--source").workloads
    assert (shown["status"], shown["config"], shown["trials"]) == ("current", GOOD, 4)
    assert [(each["config"], each["time_us"]) for each in shown["finalists"]] == [(GOOD, shown["time_us"])]
    assert "marked_" in shown["source"]
    found = by_fault(shown)
    assert {fault: each["cause"] for fault, each in found.items()} == {
        "wrong": "wrong",
        "raises": "build",
        "does_not_compile": "build",
    }
    assert all(f"missing_{name}" in found["does_not_compile"]["message"] for name in "abcd")
    assert "my size\none\ntwo\nthree\nfour" in found["raises"]["message"]
    assert 'my ops.py", line 13, in marked_kernel' in found["raises"]["message"]

    lines = [line.strip() for line in run("show", *tuned).out.splitlines()]
    assert "winner: block=4 mark=1 fault=none, which matches the reference" in lines
    for failure in found.values():
        assert {failure["repeat"], *map(str.strip, failure["message"].splitlines())} <= set(lines)


def test_each_line_repeats_its_failure_with_no_cache(tuned, cache, tmp_path):
    found = by_fault(run("show", *tuned, "--json").workloads[0])
    environment = os.environ | {"AUTOTUNE_CACHE_DIR": str(cache)}
    failure = found.pop("does_not_compile")
    done = subprocess.run(
        [sys.executable, "-c", failure["repeat"]], capture_output=True, text=True, env=environment, cwd=tmp_path
    )
    assert done.returncode == 1
    assert failure["message"].partition("\n")[0] in done.stderr
    for failure in found.values():
        with autotune.configure(allow_torch=True), pytest.raises(autotune.BuildError) as raised:
            exec(failure["repeat"], {})
        assert failure["message"] in str(raised.value)


def test_show_needs_no_manifest_and_leaves_out_what_has_been_mended(tuned, tmp_path):
    source = tuned[0].with_name("my ops.py")
    (shown,) = run("show", *tuned[1:], "--import", source, "-k", "64", "--json").workloads
    assert by_fault(shown) == by_fault(run("show", *tuned, "--json").workloads[0])
    (tmp_path / "mended.py").write_text(source.read_text().replace('3 if fault == "wrong"', "2 if True"))
    (shown,) = run("show", *tuned[1:], "--import", tmp_path / "mended.py", "--json").workloads
    assert (shown["outdated_failures"], set(by_fault(shown))) == (1, {"raises", "does_not_compile"})
    assert "holds no winner or trial" in run("show", tuned[0], "--cache-dir", tmp_path, status=2).err


class Rounding(Enum):
    UP = 1


def test_a_line_gives_back_the_workload_whatever_its_layouts_texts_and_modes(monkeypatch):
    @autotune.op(autotune.Template(mapped), modes=list(MODES), scalars="limit")
    def awkward(x, ids, bias=None, *, note: str, limit: float, sizes=(1,), kind=torch.int8, rounding=Rounding.UP):
        return x

    assert failures.SWITCHES.keys() == MODES.keys()
    op, config = awkward.definition, {"class": "'); exit('\n", "tile": (1, 2)}
    values = {
        "x": TensorSpec((3, 4), "float32", (0, 2), align=4),
        "ids": TensorSpec((), "int64"),
        "bias": None,
        "note": '"""\n\u202e',
        "limit": float("-inf"),
        "sizes": (2,),
        "kind": torch.bfloat16,
        "rounding": Rounding.UP,
    }
    workload = op.workload(values | {name: not mode.read() for name, mode in MODES.items()})
    monkeypatch.setattr(failures, "imports_of", lambda op: [])
    seen = []
    awkward.with_config = lambda **knobs: lambda **arguments: seen.extend([knobs, workload_of(awkward, **arguments)])
    line = failures.repeating_line(op, workload, choose("cpu"), config)
    assert len(line.splitlines()) == 1
    exec(line, {})
    assert seen == [config, workload]
    assert seen[1].scalars == workload.scalars


def test_a_line_gives_a_whole_number_where_the_op_refuses_a_float():
    ids = torch.zeros(8, dtype=torch.int32)
    workload = workload_of(autotune.ops.add, ids, ids, alpha=2)
    line = failures.repeating_line(autotune.ops.add.definition, workload, choose("cpu"), {"blok": 1})
    with pytest.raises(autotune.ArgumentError, match="has no knob 'blok'"):
        exec(line, {})


@pytest.mark.parametrize("as_json", [False, True])
def test_a_failed_run_ends_with_a_command_that_shows_its_failures(as_json, tmp_path):
    (tmp_path / "unbuildable.py").write_text(
        (SUPPORT / "marked_op.py").read_text().replace('"fault": ["none"]', '"fault": ["raises"]')
    )
    manifest = manifest_of(tmp_path, "raises", source=tmp_path / "unbuildable.py")
    flags = ["--device", "cpu", "--cache-dir", tmp_path / "a cache", *["--json"] * as_json]
    output = run("tune", manifest, *flags, status=1)
    *_, advice, _, command = (output.err if as_json else output.out).splitlines()
    assert "valid=" in advice
    assert not as_json or output.workloads[0]["status"] == "failed"
    (shown,) = run(*shlex.split(command)[1:], "--json").workloads
    assert (shown["status"], list(by_fault(shown))) == ("failed", ["raises"])
    assert ".with_config(block=4, mark=1, fault='raises')" in shown["failures"][0]["repeat"]


def test_check_judges_every_config_and_stores_no_search(tuned, tmp_path, device):
    cache = shutil.copytree(tuned[2] / "binaries", tmp_path / "cache" / "binaries").parent
    manifest = manifest_of(tmp_path, "crashes", "none", "wrong", "raises", block=[4, 7])
    (checked,) = run("check", manifest, "--device", device, "--cache-dir", cache, "--json", status=1).workloads
    assert [each["status"] for each in checked["configs"]] == ["failed", "passed", "failed", "failed"]
    causes = {fault: each["cause"] for fault, each in by_fault(checked).items()}
    assert causes == {"crashes": "crash" if device == "cpu" else "error", "wrong": "wrong", "raises": "build"}
    assert (logged_trials(cache), (cache / "winners").exists()) == ([], False)
    text = run("check", manifest_of(tmp_path, "none"), "--device", device, "--cache-dir", cache).out
    assert text.splitlines()[-1] == "configs: 1 passed"


def test_with_no_reference_check_takes_a_vote(tuned, tmp_path):
    cache = shutil.copytree(tuned[2] / "binaries", tmp_path / "cache" / "binaries").parent
    source = (SUPPORT / "marked_op.py").read_text().replace('winners="marked_winners"', "has_reference=False")
    (tmp_path / "voting.py").write_text(
        source.replace('3 if fault == "wrong"', "3 if mark == 2").replace('"mark": [1, 2]', '"mark": [1]')
    )
    manifest = manifest_of(tmp_path, "none", source=tmp_path / "voting.py", mark=[2, 1, 3])
    (checked,) = run("check", manifest, "--device", "cpu", "--cache-dir", cache, "--json", status=1).workloads
    assert [each["check"] for each in checked["configs"]] == [None, *["agrees with the other configs"] * 2]


SCRIPT = """
import tilelang, torch
import tilelang.language as T

CONFIGS = [{"fault": "wrong"}, {"fault": "none"}]

@tilelang.autotune(configs=CONFIGS, ref_prog=lambda x, factor: x * factor)
@tilelang.jit(target="c")
def add(x, factor: T.float32, dtype, fault="none", unused=0):
    n = T.const("n")
    x: T.Tensor((n,), dtype)
    y = T.empty((n,), "float32")
    with T.Kernel(1, threads=1):
        for i in T.serial(n):
            y[i] = x[i] * factor + {"wrong": 1, "none": 0, "slightly": 2**-10}[fault]
    return y

RESULT = add(torch.ones(8), 2.0, torch.float32)
"""


def test_a_drop_ins_winner_is_shown_steered_and_exported_with_no_manifest(tmp_path, cache):
    """It has the name of a built-in op."""
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with autotune.patch_tilelang():
        add, x = runpy.run_path(str(script))["add"], torch.ones(8)
        (shown,) = run("show", "--op", "add", "--source", "--json").workloads
        assert (shown["status"], shown["reason"], shown["config"]) == ("current", None, {"fault": "none"})
        assert "factor" in shown["source"]
        (failure,) = shown["failures"]
        with pytest.raises(autotune.BuildError, match=r"'wrong'.* did not pass its check: differs from the reference"):
            exec(failure["repeat"], {})
    assert add.with_config(fault="slightly")(x, 2.0, torch.float32)[0] == 2 + 2**-10
    assert add(x, 2.0, torch.float32)[0] == 2
    with pytest.raises(autotune.ArgumentError, match="no knob 'fualt'; did you mean 'fault'"):
        add.with_config(fualt="none")(x, 2.0, torch.float32)
    run("cache", "export", "--python", tmp_path / "winners.py")
    pick = runpy.run_path(str(tmp_path / "winners.py"))["config"]
    assert pick("add", x=x, factor=3.0, dtype=torch.float32) == {"fault": "none"}


def test_a_drop_in_with_no_winner_has_lines_that_repeat_its_failures(tmp_path, cache):
    (script := tmp_path / "failing.py").write_text(SCRIPT.replace(', {"fault": "none"}]', "]").replace("add", "lost"))
    with autotune.patch_tilelang():
        with pytest.raises(RuntimeError, match="Mend the kernel or its ref_prog"):
            runpy.run_path(str(script))
        (shown,) = run("show", "--op", "lost", "--json").workloads
        (failure,) = shown["failures"]
        with pytest.raises(autotune.BuildError, match=r"'wrong'.* did not pass its check"):
            exec(failure["repeat"], {})
        mended = autotune.load_op("lost", f"{script}:lost").with_config(fault="none")
        assert mended(torch.ones(8), 2.0, torch.float32).tolist() == [2] * 8


def test_check_takes_a_call_of_a_drop_in(tmp_path, cache):
    (script := tmp_path / "script.py").write_text(SCRIPT + "raise SystemExit('only the function is to be run')")
    calls = [f"{script}:add({x}, 2.0, torch.float32)" for x in ("torch.randn(8)", "torch.empty(8, device='meta')")]
    flags = "--call", calls[0], "--call", calls[1], "--device", "cpu", "--json"
    checked, built = run("check", *flags, status=1).workloads
    assert [each["status"] for each in checked["configs"]] == ["failed", "passed"]
    assert ".with_config(fault='wrong')" in checked["failures"][0]["repeat"]
    assert [built["status"], *(each["status"] for each in built["configs"])] == ["built"] * 3


@pytest.mark.parametrize(
    ("space", "flags", "status", "message"),
    [
        ({"block": [7]}, [], 1, "no config of its space is valid"),
        ({}, ["--arch", "hopper"], 2, "unknown architecture 'hopper'"),
        ({}, ["--arch", "sm_88"], 2, "name one of sm_80"),
        ({}, ["--arch", "sm_90", "--device", "cpu"], 2, "not both"),
        ({"block": [*range(1, 2000)], "mark": [*range(2000)]}, [], 2, "3,998,000 combinations"),
        ({"mark": [1, 2, 3]}, ["--dry-run"], 0, "configs: 3 planned"),
    ],
)
def test_check_with_nothing_to_build(space, flags, status, message, tmp_path):
    output = run("check", manifest_of(tmp_path, "none", **space), *flags, "--cache-dir", tmp_path / "no", status=status)
    assert message in output.out + output.err
    assert not (tmp_path / "no").exists()


def test_a_check_that_skips_everything_does_not_pass(tmp_path):
    manifest = write_manifest(tmp_path, "marked", {"x_shape": [64], "device": "cuda"}, imports=["marked_op.py"])
    assert "pass --arch" in run("check", manifest, "--device", "cpu", status=2).err


HUNGRY = """
import tilelang.language as T, torch, autotune

def hungry_kernel(live, staged):
    @T.prim_func
    def main(x: T.Tensor((2048, 96), "float32"), out: T.Tensor((2048, 96), "float32")):
        with T.Kernel(2, threads=1024) as tile:
            row, values = T.get_thread_binding(), T.alloc_local((96,), "float32")
            stage = T.alloc_shared((staged, 1024), "float32")
            values[0] = x[tile * 1024 + row, 0]
            for i in T.unroll(1, live):  # a chain, so that all are live across the barrier
                values[i] = values[i - 1] * x[tile * 1024 + row, i]
            stage[staged - 1, row] = values[live - 1]
            T.sync_threads()
            for i in T.unroll(live):
                out[tile * 1024 + row, i] = values[i] * stage[staged - 1, 1023 - row]
    return main

CONFIGS = [dict(live=2, staged=1), dict(live=96, staged=16), dict(live=2, staged=64)]

@autotune.op(autotune.Template(hungry_kernel, space=CONFIGS, device="cuda"))
def hungry(x: torch.Tensor) -> torch.Tensor:
    return x
"""


@pytest.mark.nvcc
def test_a_space_builds_for_an_absent_card_with_each_configs_resources(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("autotune.commands.check.cards_here", list)
    (tmp_path / "hungry.py").write_text(HUNGRY)
    manifest = write_manifest(tmp_path, "hungry", {"x_shape": [2048, 96]}, imports=[tmp_path / "hungry.py"])
    (checked,) = run("check", manifest, "--arch", "sm_90a", "--cache-dir", cache, "--json", status=1).workloads
    lean, spilling, _ = checked["configs"]
    assert [each["status"] for each in checked["configs"]] == ["built", "built", "failed"]
    assert checked["failures"][0]["message"] == "needs 262144 bytes of shared memory, and a block has 232448"
    assert [lean[name] for name in ("blocks", "threads", "spill_bytes")] == [2, 1024, 0]
    assert (lean["shared_bytes"], spilling["shared_bytes"]) == (4096, 65536)
    assert lean["registers"] < spilling["registers"] <= 64  # the most that each of 1,024 threads can have
    assert spilling["spill_bytes"] > 0

    card = typical_card("9.0")
    assert replace(card, model="H100") == H100
    store_winner(cache, entries(manifest)[0], card, spilling["config"])
    (shown,) = run("show", manifest, "--cache-dir", cache, "--source", "--json").workloads
    assert shown["finalists"][0]["launches"] == spilling["launches"]
    assert shown["source"].count("__launch_bounds__(1024") == 1
    rows = [line.split() for line in run("show", manifest, "--cache-dir", cache).out.splitlines()]
    assert rows[-1][3:] == [f"{spilling[name]:,}" for name in ("registers", "spill_bytes", "shared_bytes")] + [
        "2",
        "1,024",
        "winner",
    ]


@pytest.mark.gpu
def test_a_winner_keeps_its_finalists_resources_without_its_binaries(tmp_path, cache):
    manifest = manifest_of(tmp_path, "none")
    tune(manifest, device="cuda", cache_dir=cache)
    shutil.rmtree(cache / "binaries")
    (finalist,) = run("show", manifest, "--cache-dir", cache, "--json").workloads[0]["finalists"]
    assert (finalist["blocks"], finalist["threads"], finalist["spill_bytes"]) == (16, 32, 0)
    assert finalist["registers"] > 0
    (checked,) = run("check", manifest, "--arch", choose("cuda").arch, "--cache-dir", cache, "--json").workloads
    assert checked["status"] == "passed"
