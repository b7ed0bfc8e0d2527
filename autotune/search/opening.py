"""The configs that are tried before there are results to model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.core.space import Config
from autotune.search.candidates import Candidates

ODD_SIZE_PENALTY = 3.0
"""In logarithms of a config's odds, for each size that is not a power of two, which hardware tends to favour."""
EXTREME_PENALTY = 1.5
"""Likewise, for each knob at an end of its values, since an author lists values on both sides of the likely best."""
DRAWS = 24


def draw(candidates: Candidates, rows: np.ndarray, asked: Sequence[Config], rng: np.random.Generator) -> int:
    """A random one of `rows`, with knob values that `asked` has had too few of.

    So each value comes about as often as in random search, but the picks do not crowd together by chance.
    """
    encoding, levels, branch = candidates.encoding, candidates.levels[rows], candidates.branch[rows]
    # One pick in four has no such leaning, or the model could not learn whether it holds here.
    penalty = ODD_SIZE_PENALTY * encoding.odd_sizes(levels) * (len(asked) % 4 != 3)
    penalty += EXTREME_PENALTY * encoding.extremes(levels)
    odds = np.empty(len(rows))
    # A branch is not penalised for having more knobs.
    for inside in (branch == each for each in np.flatnonzero(np.bincount(branch))):
        own = np.exp(penalty[inside].min() - penalty[inside])
        odds[inside] = own / own.mean()
    drawn = rng.choice(len(rows), DRAWS, p=odds / odds.sum())
    due = len(asked) * (levels[drawn, None] == levels[drawn]).mean(axis=1)
    had = (levels[drawn, None] == encoding.levels(asked)).sum(axis=1)
    return int(rows[drawn[(due - had).sum(axis=1).argmax()]])
