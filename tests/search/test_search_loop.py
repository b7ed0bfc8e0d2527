import itertools
import math
import random
import subprocess
import sys

import pytest

from autotune.core.space import Branch, Space, config_key
from autotune.manifest.options import SAMPLERS
from autotune.search import Observation, Prior, Search

pytestmark = pytest.mark.quick

every_sampler = pytest.mark.parametrize("sampler", SAMPLERS)
GRID = Space([Branch({"x": range(1, 21), "y": range(1, 21)}, lambda config: config["x"] + config["y"] <= 30)])
MIXED = Space(
    [
        Branch(
            {"strategy": ["tiled"], "tile": [[16, 16], [16, 32], [64, 8]], "swizzle": [True, False], "depth": range(9)},
            lambda config: config["depth"] != 3,
        ),
        Branch({"strategy": ["flat"], "hint": [None, "low", {"level": 2}, 1, True], "depth": [1, 2, 50]}),
        Branch.from_configs([{"strategy": "listed", "scale": 1}, {"strategy": "listed", "scale": 1.0, "pad": []}]),
    ]
)


def bowl(config):
    return 10.0 + (config["x"] - 7) ** 2 + (config["y"] - 13) ** 2


def erratic(config):
    checksum = sum(config_key(config).encode())
    return None if checksum % 5 == 0 else 1.0 + checksum % 17


def keys(observations):
    return [config_key(seen.config) for seen in observations]


@every_sampler
def test_proposals_are_valid_new_and_cover_every_branch(run, sampler):
    search = Search(MIXED, budget=40, sampler=sampler, early_stop=False)
    seen = run(search, erratic, lag=8)
    assert len(seen) == len(set(keys(seen))) == 40
    assert all(result.config in MIXED for result in seen)
    assert {result.config["strategy"] for result in seen} == {"tiled", "flat", "listed"}
    assert search.stop_reason == "budget"


@every_sampler
def test_the_seed_decides_the_proposals(run, sampler):
    first, again, other = (keys(run(Search(GRID, budget=24, sampler=sampler, seed=s), bowl)) for s in (1, 1, 2))
    assert first == again
    assert (first == other) == (sampler == "grid")


@every_sampler
def test_a_space_that_fits_the_budget_is_asked_for_at_once(sampler):
    search = Search(MIXED, budget=65, sampler=sampler)
    assert sorted(map(config_key, search.ask(128))) == sorted(map(config_key, MIXED))
    assert search.stop_reason == "exhausted"


@every_sampler
def test_a_search_where_everything_fails_spends_its_budget(run, sampler):
    assert len(run(Search(GRID, budget=60, sampler=sampler), lambda config: None)) == 60


@pytest.mark.parametrize(("branch", "configs"), [(Branch({}), [{}]), (Branch({"x": [1]}, lambda config: False), [])])
def test_degenerate_spaces(branch, configs):
    search = Search(Space([branch]), budget=8)
    assert search.ask(8) == configs
    assert search.stop_reason == "exhausted"


@every_sampler
def test_a_billion_sparse_combinations_are_not_listed(run, sampler):
    checks = 0

    def valid(config):
        nonlocal checks
        checks += 1
        return config["k0"] == config["k1"] == config["k2"] == config["k3"] > 1

    space = Space([Branch({f"k{index}": range(1, 11) for index in range(9)}, valid)])
    seen = run(Search(space, budget=32, sampler=sampler), lambda config: float(sum(config.values())))
    assert checks < 300_000
    assert len(set(keys(seen))) == 32
    assert all(result.config in space for result in seen)


def test_the_default_config_leads_into_a_space_too_sparse_to_sample(run):
    knobs = {f"k{index}": range(100) for index in range(5)}
    space = Space([Branch(knobs, lambda config: config["k0"] == config["k1"] == config["k2"] == config["k3"] == 9)])
    seen = run(Search(space, budget=24, first=[dict.fromkeys(knobs, 9)]), lambda config: 1.0 + config["k4"])
    assert len(set(keys(seen))) == 24


def test_first_configs_lead_even_from_outside_the_space(run):
    first = [{"x": 99, "y": 1, "extra": "a"}, {"x": 2, "y": 2}, {"x": 3, "y": 3}]
    seen = run(Search(GRID, budget=20, first=first, history=[Observation(first[1], 5.0)]), bowl)
    assert [result.config for result in seen[:2]] == [first[0], first[2]]
    assert len(seen) == 19


@every_sampler
def test_history_counts_and_is_not_repeated(run, sampler):
    history = run(Search(GRID, budget=16, sampler=sampler), erratic)
    seen = run(Search(GRID, budget=28, sampler=sampler, history=history), erratic)
    assert len(set(keys(history + seen))) == len(history + seen) == 28


def test_at_most_two_rounds_are_pending():
    search = Search(GRID, budget=64)
    assert [len(search.ask(128)) for _ in range(3)] == [8, 8, 0]
    assert search.stop_reason is None


def test_each_result_makes_room_for_a_config():
    search = Search(GRID, budget=64, early_stop=False)
    pending = search.ask(8) + search.ask(8)
    for _ in range(48):
        config = pending.pop(len(pending) // 2)
        search.tell(config, bowl(config))
        pending += search.ask(8)
        assert len(pending) == 16


@pytest.mark.parametrize("value", [0, -1, 1e300, math.inf, math.nan])
def test_odd_and_missing_features_do_no_harm(value):
    searches = [Search(GRID, budget=32, seed=seed) for seed in range(7)]
    for search in searches:
        while configs := search.ask(8):
            for config in configs:
                features = {"waves": value, "threads": value if config["x"] % 2 else 64, "unknown": 1}
                search.tell(config, bowl(config), features if config["y"] % 5 else {})
    assert sorted(search.study.best_value for search in searches)[3] <= 11


def test_asking_one_at_a_time_gives_distinct_configs():
    search = Search(GRID, budget=21)
    while search.stop_reason is None:
        [config] = search.ask(1)
        search.tell(config, bowl(config))
    assert len({config_key(trial.params) for trial in search.study.trials}) == 21


def test_stops_within_two_percent_of_the_floor():
    search = Search(MIXED, budget=100)
    search.tell(search.ask(1)[0], 10.0)
    search.floor_us = 9.7
    assert search.stop_reason is None
    search.floor_us = 9.9
    assert (search.stop_reason, search.ask(8)) == ("floor", [])


def test_converges_stays_converged_and_can_be_reopened(run):
    search = Search(GRID, budget=64)
    history = run(search, lambda config: 10.0, lag=8, noise=0.003)
    assert (search.stop_reason, len(history)) == ("converged", 48)
    assert Search(GRID, budget=64, history=history).stop_reason == "converged"
    assert len(run(Search(GRID, budget=64, history=history, reopened=True), lambda config: 10.0)) == 16


TILES = Space([Branch.from_configs(list(Branch({"x": [1, 2, 3], "y": [1, 2, 3, 4, 5, 6], "z": range(5)})))])


def peaked(config):
    return None if config["x"] * config["y"] > 12 else 10.0 * config["x"] * (1 + config["y"] / 2) + 2 * config["z"]


@pytest.mark.parametrize("seed", range(3))
def test_a_list_with_a_clear_peak_is_settled_early(seed, run):
    history = run(search := Search(TILES, budget=64, seed=seed), peaked, lag=8)
    assert (search.stop_reason, search.study.best_value) == ("converged", 15.0)
    assert 30 <= len(history) < 48
    assert Search(TILES, budget=64, history=history).is_settled
    untried = next(config for config in TILES if config not in [each.config for each in history])
    for options in ({"early_stop": False}, {"reopened": True}, {"first": [untried]}, {"budget": 90}):
        assert not Search(TILES, **{"budget": 64, "history": history} | options).is_settled


def test_a_list_whose_times_cannot_be_foreseen_is_seldom_cut_short(run):
    """Noise can look like a pattern: that cut 2 of 60 such searches."""
    rng = random.Random(0)
    lengths = [len(run(Search(TILES, budget=64), lambda config: rng.uniform(10, 20))) for _ in range(10)]
    assert sum(length < 48 for length in lengths) <= 1


def test_keeps_going_while_it_improves(run):
    times = (100 * 0.95**trial for trial in range(64))
    assert len(run(Search(GRID, budget=64), lambda config: next(times))) == 64


def test_priors_with_foreign_configs_do_no_harm(run):
    foreign = [{"strategy": "gone", "depth": 1}, {"strategy": "flat", "depth": "deep"}, {}, {"tile": [1, 2, 3]}]
    foreign += [{"strategy": "tiled", "depth": depth, "old": True} for depth in range(-5, 50)]
    search = Search(MIXED, budget=32)
    observations = [Observation(config, 1.0 + index) for index, config in enumerate(foreign)]
    search.learn_from([Prior([], 0), Prior([Observation({}, None)], 0), Prior(observations, 1)])
    assert all(result.config in MIXED for result in run(search, erratic))


@pytest.mark.parametrize(("related", "trials"), [(1, 12), (-1, 50)], ids=["alike", "opposite"])
def test_a_space_that_fits_is_enumerated_unless_its_priors_prove_right(related, trials, run):
    search = Search(Space([Branch({"x": range(50)})]), budget=64)
    search.learn_from([Prior([Observation({"x": x}, 60.0 + related * x) for x in range(50)], 1)])
    seen = run(search, lambda config: 60.0 + config["x"])
    assert (len(seen), min(result.time_us for result in seen)) == (trials, 60)


@pytest.mark.parametrize(("winner_us", "trials"), [(10.0, 16), (10.5, 24), (20.0, 48)], ids=["best", "good", "poor"])
def test_priors_that_predict_nothing_shorten_a_search_only_if_their_winner_is_good(winner_us, trials, run):
    times = {x: (10.0, 30.0)[x % 2] for x in range(200)} | {100: winner_us}
    opposite = {x: 40.0 - time for x, time in times.items()} | {100: 9.0}
    search = Search(Space([Branch({"x": range(200)})]), budget=64, first=[{"x": 0}])
    search.learn_from([Prior([Observation({"x": x}, time) for x, time in opposite.items()], 1)])
    assert len(run(search, lambda config: times[config["x"]])) == trials


def test_gains_as_small_as_noise_do_not_prolong_a_warm_search(run):
    space = Space([Branch({name: range(5) for name in "xyz"})])
    search, clock = Search(space, budget=64), itertools.count()
    search.learn_from([Prior([Observation(config, 10.0) for config in space], 1, has_ended=True)])
    assert len(run(search, lambda config: 10.0 - 0.001 * next(clock))) == 12


@pytest.mark.parametrize(("free", "trials"), [(0, 20), (7, 27), (400, 40)])
def test_free_results_do_not_spend_the_budget_until_there_are_as_many(free, trials):
    search, told = Search(GRID, budget=20), 0
    while search.stop_reason is None:
        for config in search.ask(8):
            search.tell(config, bowl(config), {"threads": 32 * config["x"]}, is_free=told < free)
            told += 1
    assert (told, search.stop_reason) == (trials, "budget")


def test_a_budget_that_just_holds_the_first_configs_asks_for_no_others():
    search = Search(GRID, budget=1, first=[{"x": 1, "y": 1}])
    search.tell(*search.ask(8), None, is_free=True)
    assert search.ask(8) == []


def test_misuse_is_named():
    with pytest.raises(ValueError, match="choose from model, tpe, random, grid"):
        Search(GRID, budget=8, sampler="best")
    with pytest.raises(ValueError, match="not pending"):
        Search(GRID, budget=8).tell({"x": 1, "y": 1}, 1.0)


def test_a_search_is_silent_and_loads_no_slow_library():
    script = """
import sys
from autotune.search import Observation, Prior, Search
from autotune.core.space import Branch, Space
search = Search(Space([Branch({"x": range(50)})]), budget=24)
while search.stop_reason is None:
    for config in search.ask(8):
        search.tell(config, 1.0 + config["x"])
print(search.stop_reason, "sklearn" in sys.modules, "scipy" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("budget False False\n", "")
