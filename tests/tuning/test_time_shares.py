"""`calls` decides where a time limit goes. The scheduler and the studies are real; no worker is started."""

import math
import time
from unittest.mock import Mock

import pytest
from helpers import entries, write_manifest

from autotune.core.device import choose
from autotune.manifest.options import TuningOptions
from autotune.runtime import kernels
from autotune.store.trials import Trial
from autotune.timing.summary import Summary
from autotune.tuning.finals import store_winner
from autotune.tuning.run import Run
from autotune.tuning.scheduler import Running
from autotune.tuning.shares import TimeShares
from autotune.workers.events import Timed


def planned(folder, *rows, **options):
    rows = [{"x_shape": [size], "calls": calls, **dict(more)} for size, calls, *more in rows]
    manifest = write_manifest(folder, "scaled_sine", *rows, imports=["toy_ops.py"])
    return Run(entries(manifest), [choose("cpu")], folder / "cache", TuningOptions(**options))


def size_of(study):
    return study.target.workload["x"].numel


def test_equal_workloads_add_their_calls_but_not_those_of_another_device(tmp_path):
    run = planned(tmp_path, (64, 5), (128, 1), (64, 7), (64, 100, ("devices", ["cuda"])))
    assert [study.target.entry.calls for study in run.studies.values()] == [12, 1]


def executor(**methods):
    return Mock(width=lambda model: 2, obstacle=lambda model: None, should_wait=lambda study: False, **methods)


def test_the_heaviest_goes_first_and_gets_the_most_time(tmp_path):
    run, started = planned(tmp_path, (64, 1), (2**22, 10), (2**20, 1000), time_limit=1000), []
    with pytest.raises(KeyboardInterrupt):
        run.execute(executor(start=started.append, step=Mock(side_effect=KeyboardInterrupt)), time.monotonic(), False)
    seconds = {size_of(each.study): each.share * (each.deadline - each.started) for each in started}
    assert list(seconds) == [2**20, 2**22]
    assert seconds == pytest.approx({2**20: 1000, 2**22: 2 * 1000 * 40 / 1040}, rel=0.05)


def test_a_measurement_overrules_the_estimate(tmp_path):
    run = planned(tmp_path, (2**20, 1), (2**22, 1), (2**24, 0))
    small, large, uncalled = studies = list(run.studies.values())
    shares = TimeShares(studies)
    assert shares.heaviest_first() == [large, small, uncalled]
    small.tell(Trial({"block": 8, "laps": 1}, "ok", 9000))
    assert shares.weights()[large] == pytest.approx(36000, rel=0.02)
    large.tell(Trial({"block": 8, "laps": 1}, "ok", 1000))
    assert shares.among(studies, 1) == pytest.approx({small: 0.9, large: 0.1, uncalled: 0})


def test_a_search_that_its_share_cut_short_gets_the_time_that_is_left(tmp_path):
    sizes = []

    def one_trial(running):
        study, target = running.study, running.study.target
        sizes.append(size_of(study))
        study.open()
        (config,) = study.ask(1, [])
        binary = kernels.obtain(target.task.request(config), target.binaries).binary
        trial = target.task.trial(config, binary, "ok", 5.0)
        target.task.log.append(trial), study.tell(trial)
        timed, cut_short = Timed([Summary.of([5.0] * 11)], [], {}), sizes == [128, 64]
        running.result = store_winner(study, [target.task.candidate(config, binary)], timed, cut_short)

    run = planned(tmp_path, (64, 1), (128, 100), time_limit=1000)
    run.execute(executor(start=one_trial), time.monotonic(), show_progress=False)
    assert sizes == [128, 64, 64]
    assert [(result.status, result.trials_run) for result in run.results] == [("tuned", 2), ("tuned", 1)]


def opened(tmp_path, share, seconds_ago=10):
    (study,) = planned(tmp_path, (64, 1), time_limit=1000).studies.values()
    study.open()
    started = time.monotonic() - seconds_ago
    return study, Running(study, Mock(), started, started + 1000, share)


def test_a_share_does_not_end_while_the_default_is_awaited(tmp_path):
    study, running = opened(tmp_path, share=0.001)
    default, other = study.ask(2, [])
    assert default == study.target.default
    study.tell(Trial(other, "ok", 9.0))
    assert running.seconds_left > 900
    study.tell(Trial(default, "ok", 5.0))
    assert running.seconds_left < 0


def test_a_search_asks_for_no_more_than_its_share_has_room_for(tmp_path):
    study, running = opened(tmp_path, share=0.45, seconds_ago=100)
    assert running.affordable(64) == 1
    study.tell(Trial(*study.ask(1, []), "ok", 5.0))
    assert (running.affordable(64), running.affordable(2)) == (3, 2)
    running.deadline = math.inf
    assert running.affordable(64) == 64
