"""When workers get and lose their jobs. The executor and the studies are real; no worker is started."""

import math
import time
from unittest.mock import Mock

import pytest
from helpers import H100, entries, write_manifest

from autotune.core.device import choose
from autotune.manifest.options import TuningOptions
from autotune.store.trials import Trial
from autotune.tuning import local
from autotune.tuning.run import Run
from autotune.tuning.scheduler import Running
from autotune.workers.events import Done, Tried


@pytest.fixture
def builds(monkeypatch):
    queue = Mock(idle=0, has=lambda group: False)
    monkeypatch.setattr(local, "BuildQueue", lambda *arguments: queue)
    return queue


def studies(folder, device, *sizes):
    manifest = write_manifest(folder, "scaled_sine", *({"x_shape": [size]} for size in sizes), imports=["toy_ops.py"])
    run = Run(entries(manifest), [device], folder / "cache", TuningOptions())
    return [Running(study, Mock(), time.monotonic(), math.inf) for study in run.studies.values()]


@pytest.mark.parametrize(("on_card", "unattended", "asked"), [(True, -1, 6), (True, 600, 0), (False, -1, 0)])
def test_builders_get_work_while_slow_studies_open(tmp_path, monkeypatch, builds, on_card, unattended, asked):
    monkeypatch.setattr(local, "_MOST_UNATTENDED", unattended)
    device = H100 if on_card else choose("cpu")
    executor = local.LocalExecutor([device], Mock(), tmp_path / "cache", jobs=2)
    first, second = studies(tmp_path, device, 128, 256)
    executor.start(first), executor.start(second)
    assert (first.result, len(first.study.pending), builds.add.call_count) == (None, asked, asked)
    assert builds.start.called == bool(asked)


@pytest.mark.parametrize("grace", [600, -1])
def test_a_job_may_end_after_its_share_of_time_but_not_long_after(tmp_path, monkeypatch, builds, grace):
    monkeypatch.setattr(local, "_GRACE_SECONDS", grace)
    monkeypatch.setattr(local.LocalExecutor, "candidate", lambda self, target, config: Mock(config=config))
    monkeypatch.setattr(local.LocalExecutor, "_start_finals", finals := Mock())
    pool, device = Mock(is_running_on=lambda card: False), choose("cpu")
    executor, (running,) = local.LocalExecutor([device], pool, tmp_path / "cache"), studies(tmp_path, device, 128)
    executor.start(running)
    target = running.study.target
    target.built = {local.config_key(config): Mock() for config in target.space}
    monkeypatch.setattr(running.study, "twin_trial", lambda config, binary: None)
    executor.step()
    ((_, job, handle), _), running.deadline = pool.start.call_args, running.started
    executor.step()
    assert (pool.cancel.called, finals.called) == (grace < 0, grace < 0)
    if grace > 0:
        handle(Tried(0, Trial(job.keywords["candidates"][0].config, "ok", 5.0), False)), handle(Done(True))
        executor.step()
        assert (running.study.best_us, pool.start.call_count, finals.called) == (5.0, 1, True)
    assert running.result is None
