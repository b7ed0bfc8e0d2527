"""Real signals, time limits and rival tuners."""

import json
import signal
import subprocess
import time

import psutil
import pytest
from helpers import cli, command, logged_trials, tune, wait_until, winner_files, write_manifest

import autotune
from autotune.core.device import choose
from autotune.workers.card import device_lock

HARMLESS = ["none", "first", "second"]


def hanging_manifest(folder):
    """In grid order, three configs pass and then one never ends."""
    row = {"x_shape": [1000], "total_shape": [1000]}
    return write_manifest(folder, "accumulate", row, imports=["faulty_ops.py"], space={"fault": [*HARMLESS, "hangs"]})


def start(manifest, cache, *flags):
    arguments = command("tune", manifest, "--cache-dir", cache, "--device", "cpu", "--json", *flags)
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)], ids=str
)
def test_a_signal_loses_no_trial_and_leaves_no_worker(tmp_path, cache, number, status):
    manifest = hanging_manifest(tmp_path)
    tuner = start(manifest, cache, "--sampler", "grid", "--jobs", "1")
    wait_until(lambda: len(logged_trials(cache)) == len(HARMLESS))
    workers = psutil.Process(tuner.pid).children(recursive=True)
    tuner.send_signal(number)
    output, errors = tuner.communicate(timeout=60)
    assert (tuner.returncode, "Traceback" in errors) == (status, False)
    assert len(workers) >= 3
    wait_until(lambda: all(map(is_gone, workers)), 10)
    if number != signal.SIGKILL:
        assert "interrupted" in json.loads(output)["workloads"][0]["reason"]

    (result,) = tune(manifest, timeout=1)
    assert (result.status, result.trials_run, result.failures) == ("tuned", 1, {"timeout": 1})


def test_a_kill_in_the_middle_of_a_build_leaves_no_compiler(tmp_path, cache):
    tuner = start(hanging_manifest(tmp_path), cache)
    family = []

    def compiling():
        family[:] = psutil.Process(tuner.pid).children(recursive=True)
        return any(
            not is_gone(process) and process.info["name"] == "cc1plus"
            for process in psutil.process_iter(["name"])
            if process in family
        )

    wait_until(compiling)
    tuner.kill()
    tuner.communicate()
    wait_until(lambda: all(map(is_gone, family)), 10)


def test_a_time_limit_keeps_the_best_so_far_and_the_search_goes_on_later(tmp_path, cache):
    manifest = hanging_manifest(tmp_path)
    (result,) = tune(manifest, time_limit=40, timeout=600, sampler="grid", jobs=1)
    assert (result.status, result.trials_run) == ("tuned", len(HARMLESS))
    assert json.loads(winner_files(cache)[0].read_text())["config"]["fault"] in HARMLESS
    assert tune(manifest, dry_run=True)[0].status == "planned"


def test_two_tuners_and_a_reader_share_a_cache(tmp_path, cache):
    rows = [{"x_shape": [size]} for size in (80, 88, 104)]
    manifest = write_manifest(tmp_path, "scaled_sine", *rows, imports=["toy_ops.py"])
    tuners = [start(manifest, cache) for _ in range(2)]
    while any(tuner.poll() is None for tuner in tuners):
        assert all(json.loads(path.read_text())["config"] for path in winner_files(cache))
        time.sleep(0.02)
    results = [json.loads(tuner.communicate()[0])["workloads"] for tuner in tuners]
    assert [tuner.returncode for tuner in tuners] == [0, 0]
    assert [sorted(each["status"] for each in pair) for pair in zip(*results, strict=True)] == [["cached", "tuned"]] * 3
    assert (len(winner_files(cache)), len(logged_trials(cache))) == (3, 6)


def test_nothing_is_timed_while_another_tuner_has_the_device(tmp_path, cache, device):
    manifest = write_manifest(tmp_path, "scaled_sine", {"x_shape": [88]}, imports=["toy_ops.py"])
    with device_lock(choose(device), shared=True):  # as a rival's builder holds it on a CPU: ours may build, not time
        tuner = start(manifest, cache, "--device", device, "--timeout", "4")
        programs = 2 if device == "cpu" else 1  # only a CPU kernel sleeps for its laps
        wait_until(lambda: len(list(cache.glob("binaries/*.json"))) == programs)
        time.sleep(5)  # longer than the time-out, which must not count this wait
        assert logged_trials(cache) == []
    output, _ = tuner.communicate(timeout=180)
    assert json.loads(output)["workloads"][0]["failures"] == {}
    assert len(logged_trials(cache)) == 2


@pytest.mark.gpu
def test_a_foreign_process_on_the_card_is_reported(tmp_path, cache):
    import torch

    torch.ones(1, device="cuda")  # this process is the foreign one
    manifest = write_manifest(tmp_path, "scaled_sine", {"x_shape": [88]}, imports=["toy_ops.py"])
    done = cli("tune", manifest, "--cache-dir", cache)
    assert done.stderr.count("warning: another process is using cuda:0") == 1


def test_a_cache_folder_that_cannot_be_written_is_refused_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(autotune.ArgumentError, match="cannot write to the cache folder"):
        tune(hanging_manifest(tmp_path), cache_dir=tmp_path / "file" / "cache")
