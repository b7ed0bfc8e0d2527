"""The valid configs that a search knows of: all of a small branch, and a growing sample of a large one."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from autotune.core.space import Branch, Config, Space
from autotune.search.encoding import Encoding

LISTING_LIMIT = 20_000
"""A branch of up to this many combinations is listed at once."""
SPARSE_LIMIT = 200_000
"""How many combinations of a branch are examined before concluding that it has nothing left."""
FIRST_SAMPLE = 1000
SAMPLE_PER_ROUND = 200
FEW_FOUND = 16
DRAWS_PER_VALID_CONFIG = 10
MOVES_PER_CONFIG = 200
LARGE = 1000
"""A space of this many valid configs has absurd corners, and can hide a peak from a short search."""


class Candidates:
    """Configs are named by their row in `configs`, `levels`, `features`, `branch` and `untried`. Rows never move."""

    def __init__(self, space: Space, seed: int, budget: int) -> None:
        self.space = space
        self.encoding = Encoding(space)
        self.configs: list[Config] = []
        self.levels = self.encoding.levels([])
        self.features = self.encoding.features(self.levels)
        self.branch = np.empty(0, dtype=int)
        self.untried = np.empty(0, dtype=bool)
        self._rng = random.Random(seed)
        self._rows: dict[bytes, int] = {}
        self._taken: set[bytes] = set()
        self._expanded: set[bytes] = set()
        self._sampled: dict[int, Branch] = {}
        unseen = 0.0
        for index, branch in enumerate(space.branches):
            if branch.listed is not None or branch.combinations <= max(LISTING_LIMIT, budget):
                self._add(index, branch)
                continue
            self._sampled[index] = branch
            self._sample(index, FIRST_SAMPLE, FIRST_SAMPLE * DRAWS_PER_VALID_CONFIG)
            found = np.count_nonzero(self.branch == index)
            # Listing takes a second. It is needed to see if the space fits in the budget, or where draws found few.
            if found <= (budget if len(self.configs) <= budget else FEW_FOUND):
                self._search_sparse(index)
            if index in self._sampled:
                unseen += found * (branch.combinations / (FIRST_SAMPLE * DRAWS_PER_VALID_CONFIG) - 1)
        self.is_large = len(self.configs) + unseen >= LARGE

    @property
    def complete(self) -> bool:
        """Whether every valid config is known."""
        return not self._sampled

    @property
    def untried_count(self) -> int:
        return int(np.count_nonzero(self.untried))

    def take(self, config: Config) -> None:
        """Never offer `config` again. It may lie outside the space."""
        if config.keys() <= set(self.encoding.names):
            key = self._key(config)
            self._taken.add(key)
            if key in self._rows:
                self.untried[self._rows[key]] = False

    def any_untried(self) -> bool:
        """Looks hard for more before it says no."""
        for index in list(self._sampled):
            if not self.untried.any():
                self._search_sparse(index)
                if not self.untried.any():
                    self._sampled.pop(index, None)
        return bool(self.untried.any())

    def grow(self, around: Sequence[Config] = ()) -> None:
        """Add fresh draws, and the neighbours of `around`, from the branches that are too large to list."""
        for index in self._sampled:
            self._sample(index, SAMPLE_PER_ROUND, SAMPLE_PER_ROUND * DRAWS_PER_VALID_CONFIG)
        self.add_neighbours(around)

    def add_neighbours(self, configs: Sequence[Config]) -> None:
        for config in configs if self._sampled else ():
            if (key := self._key(config)) not in self._expanded:
                self._expanded.add(key)
                for index, branch in self._sampled.items():
                    self._add(index, filter(branch.valid, self._moves(branch, config)))

    def walk(self, index: int) -> Iterator[Config]:
        """A branch's untried configs, in its own order as far as that is affordable."""
        if (branch := self._sampled.get(index)) is not None:
            invalid_run = 0
            for values in itertools.product(*branch.knobs.values()):
                config = dict(zip(branch.knobs, values, strict=True))
                invalid_run = 0 if branch.valid(config) else invalid_run + 1
                if invalid_run > LISTING_LIMIT:
                    break
                if not invalid_run and self._key(config) not in self._taken:
                    yield config
        while (rows := np.flatnonzero(self.untried & (self.branch == index))).size:
            yield self.configs[rows[0]]

    def rows_of(self, levels: np.ndarray) -> np.ndarray:
        """The rows of those configs that are known."""
        return np.array([self._rows[key] for row in levels if (key := row.tobytes()) in self._rows], dtype=int)

    def has_branch_for(self, config: Config) -> bool:
        return any(_may_hold(branch, config) for branch in self.space.branches)

    def nearest(self, config: Config, rows: np.ndarray) -> int:
        """The row among `rows` that is most like `config`."""
        levels = self.encoding.levels([config])
        gap = np.abs(self.features[rows] - self.encoding.features(levels)).sum(axis=1)
        gap += 0.1 * (self.levels[rows] != levels).sum(axis=1)
        # The same knob values mean something else under another template.
        gap += 100 * np.array([not _may_hold(branch, config) for branch in self.space.branches])[self.branch[rows]]
        return int(rows[gap.argmin()])

    def _moves(self, branch: Branch, config: Config) -> Iterator[Config]:
        """`config`, its one-knob changes, and some two-knob changes, which can cross a constraint that ties knobs."""
        if not _may_hold(branch, config):
            return
        start = {name: _closest(values, config.get(name)) for name, values in branch.knobs.items()}
        changes = [(name, value) for name, values in branch.knobs.items() for value in values]
        yield start
        for name, value in self._rng.sample(changes, min(len(changes), MOVES_PER_CONFIG)):
            yield {**start, name: value}
        for _ in range(MOVES_PER_CONFIG):
            yield {**start, **dict(self._rng.sample(changes, 2))}

    def _sample(self, index: int, wanted: int, draws: int) -> None:
        branch = self._sampled[index]
        drawn = (branch.draw(self._rng) for _ in range(draws))
        self._add(index, itertools.islice(filter(branch.valid, drawn), wanted))

    def _search_sparse(self, index: int) -> None:
        """Find more of a branch in which random draws are seldom valid."""
        if self._sampled[index].combinations <= SPARSE_LIMIT:
            self._add(index, self._sampled.pop(index))
            return
        known = len(self.configs)
        # Where valid configs are rare, they lie next to each other.
        for row in np.flatnonzero(self.branch == index):
            self.add_neighbours([self.configs[row]])
            if len(self.configs) >= known + SAMPLE_PER_ROUND:
                break
        if len(self.configs) == known:
            self._sample(index, SAMPLE_PER_ROUND // 10, SPARSE_LIMIT)

    def _key(self, config: Config) -> bytes:
        return self.encoding.levels([config])[0].tobytes()

    def _add(self, branch_index: int, valid_configs: Iterable[Config]) -> None:
        configs = list(valid_configs)
        levels = self.encoding.levels(configs)
        new, untried = [], []
        for position, key in enumerate(row.tobytes() for row in levels):
            if key not in self._rows:
                self._rows[key] = len(self.configs)
                self.configs.append(configs[position])
                new.append(position)
                untried.append(key not in self._taken)
        self.levels = np.vstack([self.levels, levels[new]])
        self.features = np.vstack([self.features, self.encoding.features(levels[new])])
        self.branch = np.append(self.branch, np.full(len(new), branch_index))
        self.untried = np.append(self.untried, np.array(untried, dtype=bool))


def _may_hold(branch: Branch, config: Config) -> bool:
    return "strategy" not in config or "strategy" not in branch.knobs or config["strategy"] in branch.knobs["strategy"]


def _closest(values: Sequence[object], wanted: object) -> object:
    if wanted in values:
        return values[values.index(wanted)]
    numbers = [value for value in values if isinstance(value, int | float)]
    if numbers and isinstance(wanted, int | float):
        return min(numbers, key=lambda number: abs(number - wanted))
    return values[len(values) // 2]
