"""`calls` decides where a time limit goes. The scheduler and the contests are real; no worker is started."""

import time
from unittest.mock import Mock

import pytest
from helpers import entries, write_manifest

from autotune.core.device import choose
from autotune.manifest.options import TuningOptions
from autotune.runtime import kernels
from autotune.store.trials import Trial
from autotune.timing.summary import Summary
from autotune.tuning.host import Host
from autotune.tuning.run import Run
from autotune.tuning.scheduler import Scheduler
from autotune.tuning.shares import TimeShares


def planned(folder, *rows, **options):
    rows = [{"x_shape": [size], "calls": calls, **dict(more)} for size, calls, *more in rows]
    manifest = write_manifest(folder, "scaled_sine", *rows, imports=["toy_ops.py"])
    return Run(entries(manifest), [choose("cpu")], folder / "cache", TuningOptions(**options))


def size_of(contest):
    return contest.workload["x"].numel


def test_equal_workloads_add_their_calls_but_not_those_of_another_device(tmp_path):
    run = planned(tmp_path, (64, 5), (128, 1), (64, 7), (64, 100, ("devices", ["cuda"])))
    assert [contest.entry.calls for contest in run.contests.values()] == [12, 1]


def test_the_heaviest_goes_first_and_gets_the_most_time(tmp_path, monkeypatch):
    run = planned(tmp_path, (64, 1), (2**22, 10), (2**20, 1000), jobs=1)
    deadline = time.monotonic() + 1000
    scheduler = Scheduler(run.models, run.options, Mock(), Mock(), deadline)
    monkeypatch.setattr(scheduler, "_start_runners", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        scheduler.run(list(run.contests.values()))
    seconds = {size_of(lane.contest): lane.deadline - lane.admitted for lane in scheduler.lanes}
    assert list(seconds) == [2**20, 2**22]
    assert seconds == pytest.approx({2**20: 1000, 2**22: 2 * 1000 * 40 / 1040}, rel=0.05)


def test_a_measurement_overrules_the_estimate(tmp_path):
    run = planned(tmp_path, (2**20, 1), (2**22, 1), (2**24, 0))
    small, large, uncalled = contests = list(run.contests.values())
    shares = TimeShares(contests)
    assert shares.heaviest_first() == [large, small, uncalled]
    small.tell(Trial({"block": 8, "laps": 1}, "ok", 9000))
    assert shares.weights()[large] == pytest.approx(36000, rel=0.02)
    large.tell(Trial({"block": 8, "laps": 1}, "ok", 1000))
    assert shares.among(contests, 1) == pytest.approx({small: 0.9, large: 0.1, uncalled: 0})


def test_a_search_that_its_share_cut_short_gets_the_time_that_is_left(tmp_path, monkeypatch):
    rounds = []

    def one_trial_each(scheduler, contests, share):
        rounds.append([size_of(contest) for contest in contests])
        for contest in contests:
            contest.open()
            (config,) = contest.ask(1, [])
            contest.on_built(config, kernels.obtain(contest.task.request(contest.op, config), contest.binaries).binary)
            trial = contest.task.trial(config, contest.binary(config), "ok", 5.0)
            contest.task.log.append(trial), contest.tell(trial)
            cut_short = size_of(contest) == 64 and len(rounds) == 1
            scheduler.listener.on_result(contest, contest.crown([config], {0: Summary.of([5.0] * 11)}, cut_short))

    monkeypatch.setattr(Scheduler, "run", one_trial_each)
    run = planned(tmp_path, (64, 1), (128, 100), time_limit=1000)
    run.execute(Host(run.models, Mock()), time.monotonic(), show_progress=False)
    assert rounds == [[64, 128], [64]]
    assert [(result.status, result.trials_run) for result in run.results] == [("tuned", 2), ("tuned", 1)]
