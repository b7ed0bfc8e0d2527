"""An expression as a list of steps: plain data, which is part of a kernel's key."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .values import LEAVES, Value

Step = tuple[Any, ...]
"""An operation, and then a leaf's text or the positions of earlier steps.

`x * x + 1` has the steps `("tensor", "x"), ("mul", 0, 0), ("constant", "1"), ("add", 1, 2)`.
"""


@dataclass(frozen=True)
class Formula:
    steps: tuple[Step, ...]
    results: tuple[tuple[str, int], ...]  # each output's name and step

    @classmethod
    def of(cls, results: Mapping[str, Value]) -> Formula:
        """Equal subexpressions become one step."""
        steps: dict[Step, int] = {}
        position: dict[int, int] = {}
        for value in in_order(results.values()):
            operands = value.operands if value.op in LEAVES else [position[id(each)] for each in value.operands]
            position[id(value)] = steps.setdefault((value.op, *operands), len(steps))
        return cls(tuple(steps), tuple((name, position[id(value)]) for name, value in results.items()))

    @property
    def tensors(self) -> list[str]:
        return [step[1] for step in self.steps if step[0] == "tensor"]

    @property
    def scalars(self) -> dict[str, str]:
        """The dtype of each."""
        return {step[1]: step[2] for step in self.steps if step[0] == "scalar"}

    @property
    def operations(self) -> int:
        return sum(step[0] not in (*LEAVES, "like") for step in self.steps)

    def to_json(self) -> list[object]:
        return [self.steps, self.results]


def in_order(results: Iterable[Value]) -> list[Value]:
    """Every value that the results need, each after its operands."""
    ordered: dict[int, Value] = {}
    stack = list(results)[::-1]
    while stack:
        value = stack[-1]
        waiting = [] if value.op in LEAVES else [each for each in value.operands if id(each) not in ordered]
        if waiting:
            stack += reversed(waiting)
        else:
            ordered.setdefault(id(value), stack.pop())
    return list(ordered.values())


def number(text: str) -> bool | int | float:
    """The value of a constant."""
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.lstrip("-").isdigit() else float(text)
