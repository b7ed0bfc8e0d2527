import copy
import random

import pytest
import torch
from helpers import entries, write_manifest

from autotune.checking.cases import make_case, recipes
from autotune.checking.compare import compare
from autotune.definition.tolerance import Tolerance
from autotune.timing.sampling import interleave, quick_time
from autotune.timing.summary import Summary

pytestmark = pytest.mark.quick

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("actual", "expected", "passes"),
    [
        (1.0005, 1.0, True),
        (1.01, 1.0, False),
        (NAN, NAN, True),
        (NAN, 1.0, False),
        (1.0, NAN, False),
        (INF, INF, True),
        (-INF, INF, False),
        (1e30, INF, False),
    ],
)
def test_special_values(actual, expected, passes):
    assert (compare(torch.tensor([actual, 0]), torch.tensor([expected, 0]), Tolerance(1e-3, 0, 1e-3)) is None) == passes


def test_zeros_do_not_pass_for_small_results():
    softmax = torch.randn(4096).softmax(0)
    assert "4096 elements" in compare(torch.zeros(4096), softmax, Tolerance(2e-2, 0, 2e-2))


def test_integers_are_compared_exactly():
    assert compare(torch.tensor([2**40 + 1]), torch.tensor([2**40]), Tolerance(0, 0)) is not None
    poisoned = torch.full((3,), 0xFF, dtype=torch.uint8).view(torch.bool)
    assert compare(poisoned, torch.ones(3, dtype=torch.bool), Tolerance(0, 0)) is not None


def test_the_interval_covers_the_median_and_ignores_a_lucky_sample():
    draw = random.Random(0)
    summaries = [Summary.of([0.01] + [draw.lognormvariate(0, 0.1) for _ in range(20)]) for _ in range(400)]
    assert sum(low <= 1 <= high for low, high in (each.interval_us for each in summaries)) >= 380
    assert min(each.interval_us[0] for each in summaries) > 0.8


def test_a_clearly_slow_candidate_gets_few_samples():
    counts = []
    for time_us in (10.5, 20.0):
        taken = []
        assert quick_time(lambda time_us=time_us: time_us, 10.0, lambda taken=taken: taken.append(1)) == time_us
        counts.append(len(taken))
    assert counts == [9, 2]


def test_contenders_take_turns():
    order = []
    interleave({name: lambda: 1.0 for name in "abc"}, order.append)
    rounds = [tuple(order[start : start + 3]) for start in range(0, len(order), 3)]
    assert {frozenset(each) for each in rounds} == {frozenset("abc")}
    assert len(set(rounds)) > 1


def test_a_float64_reference_runs_without_cudnn_and_the_baselines_get_it_back(tmp_path):
    (entry,) = entries(write_manifest(tmp_path, "batch_norm", {"x_shape": [2, 3, 4], "training": True}))
    op, seen = copy.copy(entry.op), []

    def reference(**values):
        seen.append((values["input"].dtype, torch.backends.cudnn.enabled))
        return entry.op.reference(**values)

    vars(op)["reference"] = reference
    make_case(op, recipes(op, entry.workload, None)[0], torch.device("cpu"))
    assert (seen[0], torch.backends.cudnn.enabled) == ((torch.float64, False), True)
