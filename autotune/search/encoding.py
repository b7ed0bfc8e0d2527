"""Turns configs into numbers, knowing nothing of what a knob means."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autotune.space import Config, Space

ABSENT = object()
"""The value of a knob in a config that lacks it."""

Feature = Callable[[Any], float]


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

    def levels(self, configs: Sequence[Config]) -> np.ndarray:
        """Values outside the space get new levels. Knobs outside it are ignored."""
        columns = [[knob.level(config.get(name, ABSENT)) for config in configs] for name, knob in self._knobs.items()]
        return np.array(columns, dtype=np.int32).reshape(len(columns), len(configs)).T

    def features(self, levels: np.ndarray) -> np.ndarray:
        columns = [np.array(knob.rows)[column] for knob, column in zip(self._knobs.values(), levels.T, strict=True)]
        return np.hstack([np.empty((len(levels), 0)), *columns])


class _Knob:
    def __init__(self, values: Sequence[Any]) -> None:
        self._features = _features_of(values)
        self._levels = {value_key(ABSENT): 0}
        # An absent knob sits amid its values, so that it is equally unlike all of them.
        self.rows = [[sum(map(feature, values)) / len(values) for feature in self._features]]

    def level(self, value: Any) -> int:
        level = self._levels.setdefault(value_key(value), len(self.rows))
        if level == len(self.rows):
            self.rows.append([feature(value) for feature in self._features])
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
    return [_equals(value, math.sqrt(0.5)) for value in distinct]


def _number_features(numbers: Sequence[float]) -> list[Feature]:
    # Sizes act by their ratios. A knob that reaches 0 is more often a count or a mode.
    scale: Feature = (lambda number: math.log2(max(number, numbers[0] / 2))) if numbers[0] > 0 else float
    low, high = scale(numbers[0]), scale(numbers[-1])
    features: list[Feature] = [lambda value: (scale(value) - low) / (high - low) if _is_number(value) else 0.5]
    if numbers[0] > 0 and len(numbers) > 2 and len(set(map(_is_power_of_two, numbers))) == 2:
        features.append(lambda value: 0.5 * _is_power_of_two(value))
    return features


def _equals(wanted: Any, weight: float) -> Feature:
    key = value_key(wanted)
    return lambda value: weight * (value_key(value) == key)


def _of_part(part: Any, feature: Feature) -> Feature:
    return lambda value: feature(_parts(value).get(part))


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_power_of_two(value: Any) -> bool:
    return _is_number(value) and math.frexp(value)[0] == 0.5
