"""Workers are handed programs and references, so an op can be tuned wherever it was defined."""

import errno
import json
import linecache
import os
import threading
from unittest.mock import Mock

import pytest
import tilelang.language as T
import torch
import tvm_ffi
from helpers import logged_trials, python, served_by, tune, winner_files, write_manifest
from small_kernels import doubling, mapped, request_of

import autotune

CELL = """
import tilelang.language as T, torch, autotune

@T.macro
def scale(x, out, index):
    out[index] = x[index] * SETTINGS["factor"]

def kernel(x, block):
    size = x.numel

    @T.prim_func
    def main(x: T.Tensor((size,), "float32"), out: T.Tensor((size,), "float32")):
        with T.Kernel(size // block, threads=32) as task:
            for i in T.Parallel(block):
                scale(x, out, task * block + i)

    return main

@autotune.op(autotune.Template(kernel, space={"block": [4, 8]}))
def in_a_cell(x):
    return x * SETTINGS["factor"]

SETTINGS = {"factor": 3.0}
"""


def assert_tuned_on_its_miss(op, x, expected, cache, trials):
    with autotune.configure(on_miss="tune"):
        y, served = served_by(lambda: op(x))
    assert (y.tolist(), served) == (expected.tolist(), {"exact": 1})
    assert [each["status"] for each in logged_trials(cache)] == ["ok"] * trials


def test_an_op_in_a_notebook_cell(device, cache, monkeypatch):
    name, cell = "<ipython-input-1>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(keepends=True), name))
    exec(compile(CELL, name, "exec"), cell)
    x = torch.randn(32, device=device)
    assert_tuned_on_its_miss(cell["in_a_cell"], x, 3 * x, cache, trials=2)


def test_an_op_in_a_function_whose_template_holds_what_cannot_be_sent(device, cache):
    factor, lock = 5.0, threading.Lock()

    def kernel(x, block):
        with lock:
            return mapped(x, lambda value: value * factor, block)

    @autotune.op(autotune.Template(kernel, space={"block": [2, 4]}))
    def local(x):
        return x * factor

    x = torch.randn(16, device=device)
    assert_tuned_on_its_miss(local, x, 5 * x, cache, trials=2)


@pytest.mark.parametrize("elsewhere", ["raises", "differs"])
def test_a_template_that_only_this_process_can_trace(elsewhere, device, cache):
    me = os.getpid()

    def kernel(x, block):
        assert os.getpid() == me or elsewhere == "differs"
        return mapped(x, lambda value: value * (2 if os.getpid() == me else 7), block)

    x = torch.randn(16, device=device)
    op = autotune.op(autotune.Template(kernel, space={"block": [2, 4]}), name="homebound")(lambda x: 2 * x)
    assert_tuned_on_its_miss(op, x, 2 * x, cache, trials=2)


@pytest.mark.gpu
def test_a_template_that_asks_the_card_and_a_callback_that_rewrites_its_code(cache):
    def kernel(x, block):
        return mapped(x, lambda value: value * 1234.0 * (torch.cuda.get_device_properties(0).major > 0), block)

    x, name = torch.randn(16, device="cuda"), "tilelang_callback_cuda_postproc"
    op = autotune.op(autotune.Template(kernel, space={"block": [2, 4]}), name="rewritten")(lambda x: 2 * x)
    tvm_ffi.register_global_func(name, lambda code, target: code.replace("0x1.348p+10f", "2.0f"))
    try:
        assert_tuned_on_its_miss(op, x, 2 * x, cache, trials=2)
    finally:
        tvm_ffi.remove_global_func(name)


def test_a_reference_that_cannot_be_sent_or_imported_is_named(cache):
    lock = threading.Lock()

    @autotune.op(autotune.Template(lambda x: mapped(x, lambda value: 2 * value)))
    def locked(x):
        with lock:
            return 2 * x

    with autotune.configure(on_miss="tune"), pytest.raises(autotune.BuildError, match=r"cannot be sent.*lock"):
        locked(torch.randn(16))


@pytest.mark.parametrize(("formula", "imports"), [("2 * x", 1), ("torch.ops.anywhere.twice(x)", 2)])
def test_a_file_is_imported_again_only_for_a_reference_that_needs_it(formula, imports, tmp_path, cache):
    (tmp_path / "counted.py").write_text(f"""
import torch, autotune
from small_kernels import mapped

with open({str(tmp_path / "imports")!r}, "a") as count:
    count.write("x")

@torch.library.custom_op("anywhere::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

@autotune.op(autotune.Template(lambda x: mapped(x, lambda value: 2 * value)), outputs={{"out": lambda x: x}})
def counted(x):
    return {formula}
""")
    (result,) = tune(write_manifest(tmp_path, "counted", {"x_shape": [16]}, imports=[tmp_path / "counted.py"]))
    assert (result.status, (tmp_path / "imports").read_text()) == ("tuned", "x" * imports)


def test_a_worker_never_runs_a_scripts_main_again(tmp_path, cache):
    (tmp_path / "train.py").write_text("""
import sys, threading, torch, autotune
from small_kernels import mapped

def main():
    with open(__file__ + ".runs", "a") as count:
        count.write("x")
    lock = threading.Lock()
    op = autotune.op(autotune.Template(lambda x: mapped(x, lambda value: value)), name="f")(lambda x: lock and x + 0)
    print(op(torch.ones(2)).tolist())

main()
""")
    assert python(tmp_path / "train.py", AUTOTUNE_CACHE_DIR=str(cache)) == [1, 1]
    assert (tmp_path / "train.py.runs").read_text() == "x"


def test_a_finalist_that_a_copy_traced_differently_is_built_again(cache):
    me = os.getpid()

    def kernel(x, block):
        is_other = block == 4 and os.getpid() != me
        return mapped(x, lambda value: value + value if is_other else 2 * value, block)

    op, x = doubling(kernel, space={"block": [2, 4]}), torch.randn(16)
    assert_tuned_on_its_miss(op, x, 2 * x, cache, trials=2)
    finalists = json.loads(winner_files(cache)[0].read_text())["finalists"]
    assert [each["program"] for each in finalists] == [
        request_of(op, each["config"], shape=(16,)).program.key for each in finalists
    ]
    assert len(finalists) == 2


def test_a_program_that_does_not_survive_json_is_built_in_a_copy(cache):
    op = doubling(lambda x: mapped(x, lambda value: 2 * value + T.float64(5e-324)))
    x = torch.randn(16, dtype=torch.float64)
    assert_tuned_on_its_miss(op, x, 2 * x, cache, trials=1)


def test_tuning_goes_on_where_this_process_cannot_fork(cache, monkeypatch):
    monkeypatch.setattr(os, "fork", Mock(side_effect=OSError(errno.ENOMEM, "Cannot allocate memory")))
    x = torch.randn(16)
    assert_tuned_on_its_miss(doubling(lambda x: mapped(x, lambda value: 2 * value)), x, 2 * x, cache, trials=1)


def test_a_baseline_that_needs_its_file_is_timed_and_the_file_is_run_once(tmp_path, cache):
    (tmp_path / "script.py").write_text("""
import torch, autotune
from small_kernels import mapped

library = torch.library.Library("needed_by_baseline", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: 2 * x, "CPU")

@autotune.op(
    autotune.Template(lambda x: mapped(x, lambda value: 2 * value)),
    baseline=lambda x: library and torch.ops.needed_by_baseline.twice(x),
)
def raced(x):
    return 2 * x
""")
    rows = {"x_shape": [16]}, {"x_shape": [32]}
    results = tune(write_manifest(tmp_path, "raced", *rows, imports=[f"{tmp_path / 'script.py'}:raced"]))
    assert [(each.status, each.torch_us > 0) for each in results] == [("tuned", True)] * 2
