"""A template's guesses open its search."""

import pytest
import torch
from helpers import H100, ROOT

import autotune
from autotune.core.device import choose
from autotune.manifest.entries import Entry
from autotune.manifest.loading import load
from autotune.manifest.options import TuningOptions
from autotune.tuning.study import Study
from autotune.tuning.target import Target


def opening(guesses, trials, cache):
    space = {"block": list(range(1, 201)), "unrolled": [False, True]}
    template = autotune.Template(lambda block, unrolled: None, space=space, default={"block": 1}, guesses=guesses)

    @autotune.op(template)
    def guessed(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    op = guessed.definition
    entry = Entry(op, "row", op.workload({"x": autotune.TensorSpec((30,), "float32")}))
    study = Study(Target(entry, choose("cpu"), cache, TuningOptions(trials=trials)))
    study.open()
    return [(each["block"], each["unrolled"]) for each in study.ask(trials, [])]


def test_they_follow_the_default_in_up_to_half_of_the_trials(cache):
    def guesses(x):
        return ({"block": each} for each in (1, x.shape[0], 999, 7, 8, 9, 10))

    asked = opening(guesses, 6, cache)
    assert asked[:4] == [(1, False), (30, False), (7, False), (8, False)]
    assert len(asked) == 6
    assert (9, False) not in asked
    assert opening(guesses, 1, cache) == [(1, False)]
    assert opening(lambda: None, 6, cache) == opening(None, 6, cache)


def test_a_single_config_is_refused(cache):
    with pytest.raises(autotune.DefinitionError, match="guesses gives a list of configs"):
        opening(lambda: {"block": 2}, 6, cache)


@pytest.mark.parametrize("name", ["linear", "resnet50_convolution", "resnet50_convolution_batch_norm"])
def test_those_of_the_hopper_loop_are_valid_and_have_several_tiles(name):
    for entry in load(ROOT / "manifests" / f"{name}.yaml", H100).entries[::7]:
        if guesses := [*entry.op.guesses(entry.workload, H100)]:
            assert all(each in entry.op.space(entry.workload, H100) for each in guesses)
            assert len({(each["rows"], each["columns"]) for each in guesses}) > 1
        else:
            assert entry.op.name == "sum_to_shape"


def test_a_few_rows_of_tiles_meet_a_large_weight_in_one_wave():
    (entry,) = (
        each
        for each in load(ROOT / "manifests" / "linear.yaml", H100).entries
        if each.id == "linear-bfloat16-k-4096-m-512-n-14336"
    )
    # Swapped, the few rows lie side by side, and so the plain order does it.
    orders = {(each["swap"], each["swizzle"]) for each in entry.op.guesses(entry.workload, H100)}
    assert orders
    assert orders <= {(False, 4), (False, 8), (True, 1)}
