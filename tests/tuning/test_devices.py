"""Several devices in one run. Processors under other names stand in for the cards, and the workers are real."""

import json
import time
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from helpers import A100, H100, cli, entries, winner_files, write_manifest

import autotune
from autotune.cli.tuning_table import print_json
from autotune.core import device as devices
from autotune.core.device import choose, choose_several
from autotune.manifest.options import TuningOptions
from autotune.tuning.local import LocalExecutor
from autotune.tuning.run import Run
from autotune.workers.pool import WorkerPool


def manifest(folder, *sizes):
    return write_manifest(folder, "scaled_sine", *({"x_shape": [size]} for size in sizes), imports=["toy_ops.py"])


def test_cards_of_a_model_share_the_workloads_and_each_model_gets_its_winners(
    device, tmp_path, cache, monkeypatch, capsys
):
    real = choose(device, 1)
    cards = [replace(real, model=model, uuid=f"test-{number}") for number, model in enumerate(["Big", "Big", "Small"])]
    timed, runners, builders, start = defaultdict(set), defaultdict(set), set(), WorkerPool.start

    def watched(pool, worker, job, handler):
        if sent := job.keywords.get("sent"):
            runners[sent.device.uuid].add(worker)
            timed[sent.device.uuid].add(sent.open(lambda task, others: task.workload["x"].numel))
        else:
            builders.add(worker)
        return start(pool, worker, job, handler)

    monkeypatch.setattr(WorkerPool, "start", watched)
    run = Run(entries(manifest(tmp_path, 80, 88, 104)), cards, cache, TuningOptions())
    with WorkerPool() as pool:
        run.execute(LocalExecutor(cards, pool, cache, jobs=2), time.monotonic(), show_progress=True)
        assert not any(worker.alive for worker in builders.union(*runners.values()))

    names = [cards[0].name, cards[2].name]
    assert [(each.device, each.status) for each in run.results] == [(name, "tuned") for name in names] * 3
    assert [path.parts[-3] for path in winner_files(cache)] == [names[0]] * 3 + [names[1]] * 3
    assert sorted([*timed["test-0"], *timed["test-1"]]) == sorted(timed["test-2"]) == [80, 88, 104]
    assert ([len(each) for each in runners.values()], len(set.union(*runners.values()))) == ([1, 1, 1], 3)
    assert len(builders) <= 2
    assert capsys.readouterr().err.count(f" on {names[1]}: tuned") == 3
    print_json(run.results, run.models)
    assert list(json.loads(capsys.readouterr().out)["devices"]) == names


@pytest.fixture
def three_cards(monkeypatch):
    def card(index):
        if index == 1:
            raise autotune.UnsupportedError("T4 is sm_75")
        return replace(A100 if index else H100, index=index)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(devices, "describe", lambda device: card(device.index))


def test_cards_are_named_by_text_or_by_list_and_all_leaves_out_old_ones(three_cards):
    for names in ("cuda:2, cuda:0,cuda:2", ["cuda:2", torch.device("cuda:0")]):
        assert [card.index for card in choose_several(names)] == [2, 0]
    with pytest.warns(autotune.AutotuneWarning, match="cuda:1 is left out: T4"):
        assert [card.model for card in choose_several("all")] == ["H100", "A100"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [("cuda:0,cpu", "cards only"), ("cuda:0,", "cards only"), ([], "cards only"), ("cuda:0,cuda:3", "sees 3 CUDA")],
)
def test_bad_lists_of_devices(three_cards, names, cause):
    with pytest.raises(autotune.ArgumentError, match=cause):
        choose_several(names)


def test_all_means_the_visible_cards_or_else_the_processor(device, tmp_path):
    visible = "0" if device == "cuda" else ""
    done = cli("tune", manifest(tmp_path, 80), "--device", "all", "--dry-run", "--json", CUDA_VISIBLE_DEVICES=visible)
    assert [each["kind"] for each in json.loads(done.stdout)["devices"].values()] == [device]
