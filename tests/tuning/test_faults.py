"""Real faulty templates: each costs its own trial, and no more."""

import os
import time
from contextlib import suppress

import psutil
import pytest
from helpers import cli, logged_trials, tune, winner_files, write_manifest

from autotune.workers.pool import WorkerPool

ROW = {"x_shape": [1000], "total_shape": [1000]}
OUTCOMES = {
    "template_raises": ("build", "ValueError: this tile is not my size"),
    "does_not_compile": ("build", "no_such_function"),
    "builder_dies": ("crash", "building it: its worker died with SIGSEGV"),
    "one_wrong_element": ("wrong", "1 of 1000 elements; element 500"),
    "skips_an_element": ("wrong", "element 777 is nan"),
    "skips_the_update": ("wrong", "total differs from the reference"),
    "wrong_on_negatives": ("wrong", "on the negative inputs"),
    "changes_its_input": ("wrong", "changed x, which is not declared as mutated"),
    "reads_its_scratch": ("wrong", "element 0 is nan"),
    "writes_past_the_end": ("wrong", "wrote outside out"),
    "segfaults": ("crash", "running it: its worker died with SIGSEGV"),
    "exhausts_memory": ("memory", "out of memory"),
    "hangs": ("timeout", "running it: did not finish within 3 s"),
}


def manifest(folder, faults, *rows):
    return write_manifest(folder, "accumulate", *rows or [ROW], imports=["faulty_ops.py"], space={"fault": faults})


def assert_outcomes(cache, outcomes):
    trials = {trial["config"]["fault"]: trial for trial in logged_trials(cache)}
    assert trials.keys() == {"none", *outcomes}
    for fault, (status, message) in outcomes.items():
        assert trials[fault]["status"] == status, trials[fault]
        assert message in trials[fault]["message"]


def test_each_fault_costs_one_trial_and_passing_faults_are_tried_again(tmp_path, cache):
    path = manifest(tmp_path, [*OUTCOMES, "harmless"])
    (result,) = tune(path, timeout=3)
    assert_outcomes(cache, OUTCOMES | {"harmless": ("ok", "")})
    assert (result.status, result.trials_run) == ("tuned", len(OUTCOMES) + 2)
    assert result.config == {"fault": "harmless"}
    assert result.failures == {"build": 2, "crash": 2, "wrong": 7, "memory": 1, "timeout": 1}

    (again,) = tune(path, timeout=1)
    assert (again.status, again.trials_run, again.failures) == ("tuned", 2, {"memory": 1, "timeout": 1})


def test_a_hung_build_costs_one_trial_and_not_its_batch(tmp_path, cache, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setenv("FAULTY_PIPE", str(tmp_path / "pipe"))
    (result,) = tune(manifest(tmp_path, ["template_hangs", "compiler_hangs", "harmless"]), build_timeout=10, jobs=1)
    hung = ("timeout", "building it: did not finish within 10 s")
    assert_outcomes(cache, {"template_hangs": hung, "compiler_hangs": hung, "harmless": ("ok", "")})
    assert result.status == "tuned"
    with pytest.raises(OSError, match="No such device"):  # no compiler is left waiting to read it
        os.open(tmp_path / "pipe", os.O_WRONLY | os.O_NONBLOCK)


def test_when_every_config_fails_the_commonest_cause_is_shown_and_other_workloads_go_on(tmp_path, cache):
    too_large = {"x_shape": [1000], "total_shape": [10**9, 1000], "label": "vast"}
    wrong_dtype = ROW | {"dtypes": ["float16"], "label": "half"}
    done = cli(
        "tune",
        manifest(tmp_path, ["harmless", "template_raises"], wrong_dtype, too_large, ROW),
        "--cache-dir",
        cache,
        "--device",
        "cpu",
    )
    assert done.returncode == 1
    assert (
        "half-float16 failed: all 3 configs failed, 2 with error: the template accumulate_kernel declares x as"
        in done.stdout
    )
    assert "vast-float32 failed: the workload is too large for" in done.stdout
    assert "Traceback" not in done.stderr
    assert len(winner_files(cache)) == 1


@pytest.mark.gpu
def test_an_illegal_access_and_a_hang_on_the_card_leave_later_timings_unharmed(tmp_path, cache):
    faults = ["before", "segfaults", "writes_past_the_end", "hangs", "exhausts_memory", "does_not_compile", "after"]
    (result,) = tune(manifest(tmp_path, faults), device="cuda", timeout=3, sampler="grid", jobs=1)
    outcomes = {fault: OUTCOMES.get(fault, ("ok", "")) for fault in faults}
    assert_outcomes(cache, outcomes | {"segfaults": ("error", "illegal memory access")})
    assert result.config["fault"] in ("before", "after")


def test_configs_that_failed_under_a_broken_compiler_are_tried_again(tmp_path, cache, monkeypatch):
    path, compiler = manifest(tmp_path, ["none"]), tmp_path / "broken-compiler"
    compiler.write_text("#!/bin/sh\necho 'fatal error: math.h: No such file' >&2\nexit 1\n")
    compiler.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("CXX", str(compiler))
        assert "1 with machine: the compiler cannot build any kernel: fatal error: math.h" in tune(path)[0].reason
    assert [(result.status, result.trials_run) for result in tune(path)] == [("tuned", 1)]


def is_worker(process):
    """Unlike the programs that its server runs while it imports, it has a session of its own."""
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        return process.ppid() != os.getpid() and os.getsid(process.pid) == process.pid
    return False


def test_a_worker_that_died_while_idle_is_not_used_again():
    with WorkerPool() as pool:
        before = set(psutil.Process().children(recursive=True))
        worker = pool.server_for("cuda").fork()
        while not (forked := [*filter(is_worker, set(psutil.Process().children(recursive=True)) - before)]):
            time.sleep(0.1)
        assert worker.usable()
        forked[0].kill()
        assert worker.connection.poll(30)
        assert not worker.usable()
