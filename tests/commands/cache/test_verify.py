import json
from dataclasses import replace

import pytest
import torch
from helpers import H100, logged_trials

import autotune
from autotune.core.device import choose
from autotune.definition import registry

pytestmark = pytest.mark.quick

LONG = {"time_us": 1e6, "interval_us": [1e6, 1e6]}  # so that a busy machine cannot make a winner slower


def test_each_winner_is_flagged_for_what_it_is_and_a_wrong_one_stops_being_served(stocked):
    here = choose("cpu")
    more_threads = [replace(here, units=here.units + extra) for extra in (1, 2, 3)]
    stocked.edit(**LONG)
    paths = [
        stocked.add_for(more_threads[0], time_us=1e-3, interval_us=[1e-3, 1e-3]),
        stocked.add_for(more_threads[1], program="older"),
        stocked.add_for(more_threads[2], format=None),
        stocked.add_for(replace(H100, model="An absent card")),
    ]
    stocked.edit("accumulate", config={"fault": "wrong_on_negatives"}, finalists=[])
    wrong = stocked.winner("accumulate")
    content = wrong.read_bytes()
    wrong.with_suffix(".rejected").write_text("an earlier one")

    reports = {(each["op"], each["device"]): each for each in stocked.json("verify", status=1)["workloads"]}
    assert {place: each["status"] for place, each in reports.items()} == {
        ("accumulate", here.name): "wrong",
        ("scaled_sine", here.name): "ok",
        ("scaled_sine", more_threads[0].name): "slower",
        ("scaled_sine", more_threads[1].name): "stale",
        ("scaled_sine", more_threads[2].name): "damaged",
        ("scaled_sine", "an-absent-card-132sm"): "skipped",
    }
    assert 0 < reports["scaled_sine", here.name]["measured_us"] < 1e6
    assert all(path.exists() for path in paths)
    assert wrong.with_suffix(".rejected").read_bytes() == content
    assert wrong.with_suffix(".1.rejected").read_text() == "an earlier one"
    assert [each["config"] for each in logged_trials(stocked.folder) if each["status"] == "wrong"] == [
        {"fault": "wrong_on_negatives"}
    ]
    with autotune.configure(on_miss="error"), pytest.raises(autotune.NotTunedError):
        registry.find("accumulate").function(*torch.ones(2, 1000))


def test_a_runner_up_that_crashes_is_struck_and_its_winner_stays(stocked):
    winner = {"config": {"fault": "none"}, "grid_barrier": True}
    runner_up = {"config": {"fault": "segfaults"}}
    stocked.edit("accumulate", finalists=[winner, runner_up])
    stocked.edit(**LONG)
    crashed, next_one = stocked.json("verify", status=1)["workloads"]
    assert (crashed["status"], next_one["status"]) == ("wrong", "ok")
    assert crashed["reason"].startswith("its runner-up: its worker died")
    assert stocked.read("accumulate")["finalists"] == [winner]
    assert len(json.loads(stocked.winner("accumulate").with_suffix(".rejected").read_text())["finalists"]) == 2


def test_a_wrong_shipped_winner_is_noted_in_the_users_cache_and_no_longer_served(stocked, shipped):
    stocked.edit("accumulate", config={"fault": "one_wrong_element"}, finalists=[])
    own = stocked.winner("accumulate")
    theirs = shipped.joinpath(*own.parts[-3:])
    theirs.parent.mkdir(parents=True)
    own.rename(theirs)
    (report,) = stocked.json("verify", "--op", "accumulate", status=1)["workloads"]
    assert (report["status"], report["shipped"]) == ("wrong", True)
    assert own.with_suffix(".rejected").read_bytes() == theirs.read_bytes()
    assert "no longer served" in report["reason"]
    for size in (1000, 2000):  # nor lent to a neighbour
        assert autotune.explain(registry.find("accumulate").function, *torch.ones(2, size)).source == "default"
