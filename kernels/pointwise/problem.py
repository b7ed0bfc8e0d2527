"""A formula applied to a workload: its results, and how a kernel walks over them. No TileLang here."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune import TensorSpec

from . import layout
from .formula import Formula
from .layout import Term
from .promotion import Type, infer, supported

DENSE, VECTOR, SPLAT, LANES = "dense", "vector", "splat", "lanes"


@dataclass(frozen=True)
class Access:
    """How an operand is read.

    The lanes of a vector are one load (`dense` if at the result's own index), one element, or a load each.
    Within a run of the walk, the operand advances by `step`.
    """

    mode: str
    terms: tuple[Term, ...]
    step: Any
    extent: Any


@dataclass(frozen=True)
class Walk:
    """A kernel goes through its results in the order of their memory. In a generic one the sizes are parameters."""

    count: Any
    run: Any  # the elements over which every operand advances evenly
    width: int
    is_flat: bool  # one run
    is_large: bool
    accesses: Mapping[str, Access]


@dataclass(frozen=True)
class Problem:
    formula: Formula
    inputs: Mapping[str, TensorSpec]

    @classmethod
    def of(cls, formula: Formula, workload: Any) -> Problem:
        used = formula.tensors
        return cls(formula, {name: spec for name, spec in workload.tensors.items() if name in used})

    @cached_property
    def types(self) -> Sequence[Type]:
        return infer(self.formula, self.inputs)

    @property
    def is_supported(self) -> bool:
        return supported(self.formula, self.types)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return layout.broadcast_shape(self.inputs)

    @cached_property
    def order(self) -> list[int]:
        return layout.memory_order(self.inputs.values(), self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def dtypes(self) -> dict[str, str]:
        """Of the outputs."""
        return {name: self.types[step].dtype for name, step in self.formula.results}

    @cached_property
    def outputs(self) -> dict[str, TensorSpec]:
        return {name: layout.dense(self.shape, self.order, dtype) for name, dtype in self.dtypes.items()}

    @property
    def nbytes(self) -> int:
        read = sum(min(spec.numel, layout.extent(spec)) * spec.itemsize for spec in self.inputs.values())
        return read + sum(spec.nbytes for spec in self.outputs.values())

    def width(self, vector_bytes: int) -> int:
        """The elements in a vector. A broadcast operand is not read in vectors, so its dtype does not count."""
        streamed = [spec for spec in (*self.inputs.values(), *self.outputs.values()) if spec.numel == self.count]
        return max(vector_bytes // max(spec.itemsize for spec in streamed), 1)

    def walk(self, width: int) -> Walk:
        accesses = {name: self._access(spec, width) for name, spec in self.inputs.items()}
        firsts = [each.terms[0] for each in accesses.values() if each.terms]
        run = min([self.count, *(each.divisor if each.divisor > 1 else each.size or self.count for each in firsts)])
        is_large = layout.needs_64_bits(self.count, *(each.extent for each in accesses.values()))
        return Walk(self.count, run, width, run == self.count, is_large, accesses)

    def _access(self, spec: TensorSpec, width: int) -> Access:
        strides = layout.broadcast_strides(spec, self.shape)
        terms = layout.terms_of((self.shape[axis], strides[axis]) for axis in self.order)
        if layout.is_vector(terms, spec, width):
            mode = DENSE if terms == (Term(1, None, 1),) else VECTOR
        else:
            mode = SPLAT if all(each.divisor % width == 0 for each in terms) else LANES
        return Access(mode, terms, terms[0].stride if terms and terms[0].divisor == 1 else 0, layout.extent(spec))
