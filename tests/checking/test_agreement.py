"""The vote that stands in for a reference, on functions that play kernels."""

import itertools
from functools import partial

import pytest
import torch

from autotune.checking.agreement import AGREES, ALONE, OUTVOTED, TIED, UNDECIDED, UNSTEADY, Ballot, Poll
from autotune.definition.comparison import as_comparison
from autotune.dropin.judging import by_numbers

RIGHT = torch.arange(1.0, 9.0)
KERNELS = {
    "right": lambda out: out.copy_(RIGHT),
    "wrong": lambda out: out.copy_(-RIGHT),
    "worse": lambda out: out.copy_(RIGHT.flip(0)),
    "short": lambda out: out[:6].copy_(RIGHT[:6]),
    "idle": lambda out: None,
    "adding": lambda out: out.add_(RIGHT),
}


def differ(actual, expected):
    return by_numbers(0.01, 0.01, 0.01, False, actual, expected, {})


def cast(voter):
    def run(poison):
        out = torch.full((32,), poison, dtype=torch.uint8).view(torch.float32)
        KERNELS[voter[1]](out)
        return {"out": out}

    return Ballot.of(run, ("out",), differ)


def vote(kernels, binding=True):
    poll = Poll(lambda voter: {"kernel": voter[1]}, "here", binding)
    for voter in enumerate(kernels):
        poll.add(voter, cast, differ)
    verdicts = list(poll.verdicts())
    assert len(verdicts) == len(kernels)
    assert all(passes == (message in (AGREES, ALONE, UNDECIDED)) for _, passes, message in verdicts)
    return {kernel: message.partition(" here")[0] for (_, kernel), _, message in verdicts}


@pytest.mark.parametrize(
    ("kernels", "verdicts"),
    [
        ("right", {"right": ALONE}),
        ("right wrong", {"right": TIED, "wrong": TIED}),
        ("wrong right right", {"right": AGREES, "wrong": OUTVOTED}),
        ("wrong worse right right", {"right": AGREES, "wrong": OUTVOTED, "worse": OUTVOTED}),
        ("short short", {"short": AGREES}),
        ("short short idle right", {"right": AGREES, "short": OUTVOTED, "idle": OUTVOTED}),
        ("short wrong right", {"right": AGREES, "short": OUTVOTED, "wrong": OUTVOTED}),
        ("idle idle wrong right right", {"right": AGREES, "idle": OUTVOTED, "wrong": OUTVOTED}),
        ("adding adding right", {"right": ALONE, "adding": UNSTEADY}),
    ],
)
def test_the_verdicts_do_not_depend_on_the_order(kernels, verdicts):
    for order in set(itertools.permutations(kernels.split())):
        assert vote(order) == verdicts


def test_a_vote_that_does_not_bind_still_follows_a_majority():
    assert vote(["right", "wrong"], binding=False) == {"right": UNDECIDED, "wrong": UNDECIDED}
    assert vote(["adding", "adding"], binding=False) == {"adding": UNDECIDED}
    assert vote(["wrong", "right", "right"], binding=False) == {"right": AGREES, "wrong": OUTVOTED}


@pytest.mark.parametrize("has_reference", [True, False])
def test_tilelangs_default_numbers_pass_rounding_but_no_fault(has_reference):
    def passes(actual, expected, rtol=0.01, atol=0.01, ratio=0.01):
        return by_numbers(rtol, atol, ratio, has_reference, {"out": actual}, {"out": expected}, {}) is None

    def changed(tensor, value, count=1):
        return torch.cat([tensor[:-count], torch.full((count,), value, dtype=tensor.dtype)])

    x = torch.randn(4096) + 5
    assert passes(x.bfloat16(), x)
    assert passes(changed(x, float(x[-1]) * 1.05), x)
    assert not passes(x * 1.05, x)
    assert passes(x * 1.05, x, rtol=0.06)
    assert not passes(torch.zeros(4096), x.softmax(0))
    assert not passes(changed(x, 0), x)
    assert passes(changed(x, 0, 100), x, ratio=0.05)
    assert not passes(changed(x, 0, 300), x, ratio=0.05)
    assert not passes(changed(x, torch.nan), x, ratio=0.05)
    assert not passes(changed(torch.arange(4096), 4094), torch.arange(4096))


@pytest.mark.parametrize("function", [torch.equal, torch.allclose, torch.testing.assert_close, torch.eq])
def test_pytorchs_own_comparisons_can_be_given_as_they_are(function):
    compare = partial(as_comparison(function), expected={"out": RIGHT}, values={"x": RIGHT})
    assert compare({"out": RIGHT.clone()}) is None
    assert compare({"out": RIGHT.clamp(max=7)}).startswith("compare ")
