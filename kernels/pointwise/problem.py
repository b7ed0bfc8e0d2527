"""A formula applied to a workload: its results, and how a kernel walks over them. No TileLang here."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from autotune import TensorSpec, Workload

from ..pieces.types import Index
from ..pieces.varying import symbol_of, with_numbers
from . import layout
from .formula.promotion import Type, infer, supported
from .formula.steps import Formula
from .layout import Term

FormulaOf = Callable[[Workload], Formula]
"""An op's formula for a workload. It may look at static arguments, ranks and dtypes, but not at sizes."""

# How an operand fills the lanes of one vector of the results.
DENSE = "dense"  # with one load, at the results' own index
VECTOR = "vector"  # with one load from elsewhere, as a broadcast row does
SPLAT = "splat"  # with the same element in every lane, as a broadcast column does
LANES = "lanes"  # with a load for each lane


@dataclass(frozen=True)
class Access:
    """How an operand is read."""

    mode: str  # one of the four above
    terms: tuple[Term, ...]  # from the results' index to the operand's element
    step: Index  # how far it advances within a run of the walk
    extent: Index  # the elements from its first to its last in memory


@dataclass(frozen=True)
class Walk:
    """A kernel goes through its results in the order of their memory. In a generic one the sizes are parameters."""

    count: Index  # the elements of a result
    run: Index  # the elements over which every operand advances evenly
    width: int  # the elements in a vector
    is_flat: bool  # whether it is all one run
    is_large: bool  # whether indices need 64 bits
    accesses: Mapping[str, Access]


@dataclass(frozen=True)
class Problem:
    formula: Formula
    inputs: Mapping[str, TensorSpec]
    traced: Workload | None = None  # if its first dimension is a symbol, for which `inputs` have a number

    @classmethod
    def of(cls, formula: Formula, workload: Workload) -> Problem:
        used, traced = formula.tensors, None if symbol_of(workload) is None else workload
        specs = (with_numbers(workload) if traced else workload).present
        return cls(formula, {name: spec for name, spec in specs.items() if name in used}, traced)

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
    def parameters(self) -> tuple[Mapping[str, TensorSpec], Mapping[str, TensorSpec]]:
        """The inputs and the outputs, as a kernel declares them."""
        if self.traced is None:
            return self.inputs, self.outputs
        shape = (symbol_of(self.traced), *self.shape[1:])
        outputs = {name: TensorSpec(shape, dtype) for name, dtype in self.dtypes.items()}
        return {name: self.traced.present[name] for name in self.inputs}, outputs

    @property
    def shapeless_outputs(self) -> dict[str, TensorSpec]:
        """For a generic kernel, which knows only ranks and dtypes."""
        widest = max(self.inputs.values(), key=lambda spec: spec.ndim)
        return {name: TensorSpec(widest.shape, dtype) for name, dtype in self.dtypes.items()}

    @property
    def nbytes(self) -> int:
        read = sum(min(spec.numel, spec.extent) * spec.itemsize for spec in self.inputs.values())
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
        walk = Walk(self.count, run, width, run == self.count, is_large, accesses)
        return walk if self.traced is None else self._with_symbol(walk, self.traced)

    def _with_symbol(self, walk: Walk, traced: Workload) -> Walk:
        """No term has the size of the outermost dimension, so only the counts change."""
        count = self._traced_count
        accesses = {name: replace(each, extent=traced.present[name].extent) for name, each in walk.accesses.items()}
        return replace(walk, count=count, run=count if walk.is_flat else walk.run, accesses=accesses)

    def rest(self, unit: int) -> Index:
        """The elements after the last whole `unit`. It is the number 0 where there can be none."""
        if self.traced is None:
            return self.count % unit
        return math.prod(self.shape[1:]) % unit and self._traced_count % unit

    @property
    def _traced_count(self) -> Index:
        return next(iter(self.parameters[1].values())).numel

    def _access(self, spec: TensorSpec, width: int) -> Access:
        strides = layout.broadcast_strides(spec, self.shape)
        terms = layout.terms_of((self.shape[axis], strides[axis]) for axis in self.order)
        if layout.is_vector(terms, spec, width):
            mode = DENSE if terms == (Term(1, None, 1),) else VECTOR
        else:
            mode = SPLAT if all(each.divisor % width == 0 for each in terms) else LANES
        return Access(mode, terms, terms[0].stride if terms and terms[0].divisor == 1 else 0, spec.extent)


def always(formula: Formula) -> FormulaOf:
    return lambda workload: formula


def problem_of(formula_of: FormulaOf, workload: Workload) -> Problem:
    return Problem.of(formula_of(workload), workload)


def params(formula_of: FormulaOf, workload: Workload) -> dict[str, Formula]:
    """How a template hands the formula to its kernel."""
    return {"formula": formula_of(workload)}


def covers(formula_of: FormulaOf, workload: Workload) -> bool:
    return problem_of(formula_of, workload).is_supported
