"""A miss finds its nearest winners in a large cache without reading them all."""

import shutil
from dataclasses import fields

import pytest
import torch
from helpers import workload_of
from toy_ops import scaled_sine

from autotune.core.device import choose
from autotune.store import winners
from autotune.store.files import write_json
from autotune.store.winners import Winner, Winners

pytestmark = pytest.mark.quick

EMPTY = {"dict": {}, "Config": {}, "list": [], "str": "", "float": 1.0}


def workload(size):
    return workload_of(scaled_sine, torch.empty(size, device="meta"))


@pytest.mark.parametrize("index", ["kept", "deleted", "torn"])
def test_only_the_nearest_winners_are_read(index, cache, monkeypatch):
    store, device, read = Winners(cache), choose("cpu"), []
    blank = {each.name: EMPTY[each.type.partition("[")[0].partition(" ")[0]] for each in fields(Winner) if each.compare}
    for size in range(8, 2408, 8):
        facts = {"workload": workload(size).to_json(), "device": {"name": device.name, "kind": "cpu"}}
        write_json(store.path(workload(size), device), Winner(**blank | facts).to_json())
    store.nearest(workload(1), device)
    store.path(workload(1000), device).unlink()
    (path,) = cache.glob("index/*/*.jsonl")
    if index == "deleted":
        shutil.rmtree(cache / "index")
    elif index == "torn":
        path.write_bytes(path.read_bytes()[:5000])
    first = store.nearest(workload(1001), device)
    monkeypatch.setattr(winners, "_read", lambda path, real=winners._read: read.append(path) or real(path))
    assert store.nearest(workload(1001), device) == first
    assert [winner.workload["tensors"]["x"]["shape"] for _, winner in first[:2]] == [[1008], [992]]
    assert len(read) == 64
