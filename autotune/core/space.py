"""A workload's search space: which configs exist, and which of them are valid."""

from __future__ import annotations

import itertools
import json
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]
"""Knob values by knob name. Values are JSON: numbers, booleans, text, null, or lists and mappings of them."""


def config_key(config: Mapping[str, Any]) -> str:
    """Equal for equal configs, in every process."""
    return json.dumps(config, sort_keys=True, separators=(",", ":"))


@dataclass(frozen=True)
class Branch:
    """One template's part of a space: the cross product of `knobs`, or just `listed`, filtered by `valid`."""

    knobs: Mapping[str, Sequence[Any]]
    valid: Callable[[Config], bool] = lambda config: True
    listed: Sequence[Config] | None = None

    @classmethod
    def from_configs(cls, configs: Sequence[Config], valid: Callable[[Config], bool] = lambda config: True) -> Branch:
        distinct = list({config_key(config): config for config in configs}.values())
        knobs: dict[str, list[Any]] = {}
        for config in distinct:
            for name, value in config.items():
                if value not in knobs.setdefault(name, []):
                    knobs[name].append(value)
        return cls(knobs, valid, distinct)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_listed_keys", frozenset(map(config_key, self.listed or ())))

    @property
    def combinations(self) -> int:
        """The size before the validity rule is applied."""
        return len(self.listed) if self.listed is not None else math.prod(map(len, self.knobs.values()))

    def __contains__(self, config: Config) -> bool:
        if self.listed is not None:
            return config_key(config) in self.__dict__["_listed_keys"] and self.valid(config)
        return (
            config.keys() == self.knobs.keys()
            and all(config[name] in values for name, values in self.knobs.items())
            and self.valid(config)
        )

    def __iter__(self) -> Iterator[Config]:
        product = (dict(zip(self.knobs, values, strict=True)) for values in itertools.product(*self.knobs.values()))
        return filter(self.valid, product if self.listed is None else self.listed)

    def draw(self, rng: random.Random) -> Config:
        """A uniformly drawn combination, which may be invalid."""
        if self.listed is not None:
            return rng.choice(self.listed)
        return {name: rng.choice(values) for name, values in self.knobs.items()}


@dataclass(frozen=True)
class Space:
    """The union of an op's branches. Where there are several, each has a `strategy` knob with one value, its name."""

    branches: Sequence[Branch]

    @property
    def combinations(self) -> int:
        return sum(branch.combinations for branch in self.branches)

    def __contains__(self, config: Config) -> bool:
        return any(config in branch for branch in self.branches)

    def __iter__(self) -> Iterator[Config]:
        """Every valid config, lazily."""
        return itertools.chain.from_iterable(self.branches)
