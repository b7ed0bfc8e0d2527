"""Turns configs into numbers, knowing nothing of what a knob means."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autotune.core.space import Config, Space

ABSENT = object()
"""The value of a knob in a config that lacks it."""

MAX_PRODUCTS = 28
SMALL_COUNT = 8
"""A number up to this more often counts stages or steps than it sizes a tile, and 3 is then as good as 4."""
TOTAL_WEIGHT = 7.5
"""The squared distance, in length scales, first assumed between opposite corners of a branch."""


@dataclass(frozen=True)
class Feature:
    """A number in about 0 to 1, computed from one knob's value."""

    of: Callable[[Any], float]
    weight: float = 1.0
    octaves: float = 0.0
    """For the logarithm of a size: how many doublings lie between 0 and 1."""


def value_key(value: Any) -> str:
    """Equal for equal knob values. Unlike the values themselves it is hashable, and tells True from 1."""
    return json.dumps(value, sort_keys=True) if isinstance(value, list | tuple | dict) else repr(value)


def knob_values(space: Space) -> dict[str, list[Any]]:
    """Each knob's distinct values, over all branches."""
    knobs: dict[str, dict[str, Any]] = {}
    for branch in space.branches:
        for name, values in branch.knobs.items():
            knobs.setdefault(name, {}).update((value_key(value), value) for value in values)
    return {name: list(values.values()) for name, values in knobs.items()}


class Encoding:
    """Gives a config `levels` (an integer a knob, for comparing) and `features` (in about 0 to 1, for the model)."""

    def __init__(self, space: Space) -> None:
        self._knobs = {name: _Knob(values) for name, values in knob_values(space).items()}
        self.names = list(self._knobs)
        own = [(name, feature) for name, knob in self._knobs.items() for feature in knob.features]

        # Hardware limits bind on products of sizes, such as the threads or the bytes of a tile, and ratios say
        # how much each thread does.
        sizes = [column for column, (_, feature) in enumerate(own) if feature.octaves]
        pairs = [
            (first, second)
            for first, second in itertools.combinations(sizes, 2)
            if any({own[first][0], own[second][0]} <= branch.knobs.keys() for branch in space.branches)
        ]
        pairs = sorted(pairs, key=lambda pair: pair[1] - pair[0])[:MAX_PRODUCTS]
        self._products = np.zeros((len(own), 2 * len(pairs)))
        for product, pair in enumerate(pairs):
            octaves = np.array([own[column][1].octaves for column in pair])
            self._products[pair, 2 * product] = octaves / octaves.sum()
            self._products[pair, 2 * product + 1] = octaves / octaves.sum() * (1, -1)

        varied = max((sum(len(values) > 1 for values in b.knobs.values()) for b in space.branches), default=0)
        unit = TOTAL_WEIGHT / max(varied, 1)
        # Results under one template say little about another.
        weights = [1.0 if name == "strategy" else unit * feature.weight for name, feature in own]
        self.weights = np.array(weights + [unit / len(pairs) for _ in 2 * pairs])
        """How much each feature is assumed to matter, before any result."""

    def levels(self, configs: Sequence[Config]) -> np.ndarray:
        """Values outside the space get new levels. Knobs outside it are ignored."""
        columns = [[knob.level(config.get(name, ABSENT)) for config in configs] for name, knob in self._knobs.items()]
        return np.array(columns, dtype=np.int32).reshape(len(columns), len(configs)).T

    def features(self, levels: np.ndarray) -> np.ndarray:
        columns = [np.array(knob.rows)[column] for knob, column in zip(self._knobs.values(), levels.T, strict=True)]
        own = np.hstack([np.empty((len(levels), 0)), *columns])
        return np.hstack([own, own @ self._products])

    def odd_sizes(self, levels: np.ndarray) -> np.ndarray:
        """How many of each config's sizes are not powers of two."""
        return self._total([knob.odd_sizes for knob in self._knobs.values()], levels)

    def extremes(self, levels: np.ndarray) -> np.ndarray:
        """How many of each config's numbers are at an end of their knob's values. Those near one count in part."""
        return self._total([knob.extremes for knob in self._knobs.values()], levels)

    @staticmethod
    def _total(tables: Sequence[Sequence[float]], levels: np.ndarray) -> np.ndarray:
        columns = (np.array(table)[column] for table, column in zip(tables, levels.T, strict=True))
        return sum(columns, np.zeros(len(levels)))


class _Knob:
    def __init__(self, values: Sequence[Any]) -> None:
        self.features = _features_of(values)
        self._levels = {value_key(ABSENT): 0}
        # An absent knob sits amid its values, so that it is equally unlike all of them.
        self.rows = [[sum(map(feature.of, values)) / len(values) for feature in self.features]]
        self.odd_sizes, self.extremes = [0.0], [0.0]
        self._numbers = sorted(set(filter(_is_number, values)))
        # Where no size is a power of two, they follow something else, such as the workload's.
        self._has_round_sizes = any(_odd_sizes(value) == 0 for value in values)

    def level(self, value: Any) -> int:
        level = self._levels.setdefault(value_key(value), len(self.rows))
        if level == len(self.rows):
            self.rows.append([feature.of(value) for feature in self.features])
            self.odd_sizes.append(_odd_sizes(value) * self._has_round_sizes)
            is_ordered = len(self._numbers) > 2 and _is_number(value)
            place = np.interp(value, self._numbers, np.linspace(-1, 1, len(self._numbers))) if is_ordered else 0.0
            self.extremes.append(float(place) ** 2)
        return level


def _features_of(values: Sequence[Any]) -> list[Feature]:
    distinct = list({value_key(value): value for value in values}.values())
    if len(distinct) < 2:
        return []
    if all(isinstance(value, list | tuple | dict) for value in distinct):
        parts = dict.fromkeys(part for value in distinct for part in _parts(value))
        return [_of_part(part, f) for part in parts for f in _features_of([_parts(v).get(part) for v in distinct])]
    numbers = sorted({value for value in distinct if _is_number(value)})
    others = [value for value in distinct if not _is_number(value)]
    if len(numbers) > 1:
        return _number_features(numbers) + [_equals(value, 1.0) for value in others]
    if len(distinct) == 2:
        return [_equals(distinct[0], 1.0)]
    return [_equals(value, 0.5) for value in distinct]


def _number_features(numbers: Sequence[float]) -> list[Feature]:
    low, high = numbers[0], numbers[-1]
    # Sizes act by their ratios. A knob that reaches 0 is more often a count or a mode.
    if low <= 0:
        return [Feature(lambda value: (value - low) / (high - low) if _is_number(value) else 0.5)]
    octaves = math.log2(high / low)

    def logarithm(value: Any) -> float:
        return math.log2(max(value / low, 0.5)) / octaves if _is_number(value) else 0.5

    features = [Feature(logarithm, octaves=octaves)]
    places = np.linspace(0, 1, len(numbers))
    # The logarithm crowds the upper values of an evenly spaced knob, where the model could not tell them apart.
    if np.abs(places - [logarithm(number) for number in numbers]).max() > 0.2:
        features.append(Feature(lambda value: float(np.interp(value, numbers, places)) if _is_number(value) else 0.5))
    if len(numbers) > 2 and len(set(map(_is_power_of_two, numbers))) == 2:
        features.append(Feature(lambda value: float(_is_power_of_two(value)), 0.25))
        # Warps, vectors and memory banks care which power of two divides a size.
        if len(numbers) > 4 and (twos := max(map(_twos, numbers)) - min(map(_twos, numbers))):
            features.append(Feature(lambda value: _twos(value) / twos, 0.5))
    return features


def _equals(wanted: Any, weight: float) -> Feature:
    key = value_key(wanted)
    return Feature(lambda value: float(value_key(value) == key), weight)


def _of_part(part: Any, feature: Feature) -> Feature:
    return replace(feature, of=lambda value: feature.of(_parts(value).get(part)))


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_power_of_two(value: Any) -> bool:
    return _is_number(value) and math.frexp(value)[0] == 0.5


def _twos(value: Any) -> int:
    """How many times 2 divides it."""
    return (value & -value).bit_length() - 1 if isinstance(value, int) and value else 0


def _odd_sizes(value: Any) -> float:
    if not isinstance(value, int):
        return sum(map(_odd_sizes, _parts(value).values()))
    return float(value > SMALL_COUNT and not _is_power_of_two(value))
