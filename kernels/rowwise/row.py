"""The one row reduction that all the kernels are written in, and that each device implements.

A kernel is a loop `for row in schedule.rows(...)`. Its body makes passes over the row, each with a *term*: a function
that gives a value for one element. A term gets `at`, and `at(tensor)` is that tensor's element there, in float32.
Whether a pass reads registers, shared memory or global memory is the schedule's matter.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import tilelang.language as T

from ..pieces.signatures import ABSENT, Absent
from ..pieces.types import Buffer, Expr, Index
from .problem import Problem


@dataclass(frozen=True)
class Element:
    read: Callable[[Buffer], Expr]
    column: Expr

    def __call__(self, tensor: Buffer) -> Expr:
        return self.read(tensor)


Term = Callable[[Element], Expr]
Terms = Mapping[Buffer | Absent, Term]
"""By the tensor that each is for. That of an absent tensor is left out."""


class Exponentials(NamedTuple):
    peak: Expr  # the row's maximum
    total: Expr  # of exp(x - peak)
    each: Term  # exp(x - peak)


class Row(ABC):
    @abstractmethod
    def sums(self, *terms: Term) -> list[Expr]:
        """The sum of each term over the row, in one pass."""

    @abstractmethod
    def exponentials(self, term: Term, keep: bool = False) -> Exponentials:
        """With `keep`, a later pass will ask for `each`."""

    @abstractmethod
    def write(self, results: Terms, column_sums: Terms | None = None) -> None:
        """The last pass. Each of `column_sums` is added up over all rows, in a fixed order."""

    @abstractmethod
    def value_of(self, tensor: Buffer) -> Expr:
        """From a tensor that has one element for each row, or just one. A float comes as float32."""

    @abstractmethod
    def element_of(self, tensor: Buffer, column: Expr) -> Expr:
        """From a matrix or a parameter."""

    @abstractmethod
    def record(self, values: Mapping[Buffer | Absent, Expr]) -> None:
        """To tensors that have one element for each row."""


class Schedule(ABC):
    """How a device goes through the rows. It also gives the types of a `prim_func`'s parameters."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.outer = problem, T.dynamic("rows")

    def stored_dtype(self, name: str) -> str:
        return self.problem.specs[name].dtype

    def dtype_of(self, tensor: Buffer) -> str:
        """Whatever it is stored as. Scratch buffers are float32."""
        return self.problem.specs[tensor.name].dtype if self.problem.has(tensor.name) else "float32"

    def _by_outer(self, name: str, columns: int) -> Buffer | Absent:
        """A tensor may be declared with another shape only if that has another rank."""
        if not self.problem.has(name):
            return ABSENT
        shape = self.problem.specs[name].shape
        padding = (1,) * (len(shape) == 2 and shape[1] != columns)
        return T.Tensor((self.outer, *padding, columns), self.stored_dtype(name))

    def matrix(self, name: str) -> Buffer | Absent:
        return self._by_outer(name, self.problem.width * self.problem.inner)

    def per_row(self, name: str) -> Buffer | Absent:
        return self._by_outer(name, self.problem.inner)

    def per_column(self, name: str) -> Buffer | Absent:
        return T.Tensor((self.problem.width,), self.stored_dtype(name)) if self.problem.has(name) else ABSENT

    def single(self, name: str) -> Buffer:
        return T.Tensor((1,), self.stored_dtype(name))

    def scratch_per_row(self) -> Buffer:
        return T.Tensor((self.outer, self.problem.inner), "float32")

    def partial_sums(self) -> Buffer | Absent:
        """The scratch buffer of the column sums."""
        count = self.problem.column_sums
        return T.Tensor((self.parts(), count * self.problem.width), "float32") if count else ABSENT

    def partial_totals(self) -> Buffer | Absent:
        """The scratch buffer of `total`."""
        return ABSENT

    def flag(self) -> Buffer | Absent:
        """The buffer of `require`."""
        return ABSENT

    @abstractmethod
    def parts(self) -> Expr:
        """How many partial sums each column has."""

    @abstractmethod
    def rounded(self, value: Expr, dtype: str) -> Expr:
        """The nearest value of that dtype, as float32."""

    @abstractmethod
    def rows(
        self,
        matrices: Sequence[Buffer | Absent],
        parameters: Sequence[Buffer | Absent] = (),
        statistics: Sequence[Buffer | Absent] = (),
        column_sums: Sequence[Buffer | Absent] = (),
        partials: Buffer | Absent = ABSENT,
    ) -> Iterator[Row]:
        """It is told what terms will read, the float32 values of a row that they wait for, and the sums to make."""

    @abstractmethod
    def require(self, target: Buffer, is_valid: Callable[[Expr], Expr], flag: Buffer | Absent) -> None:
        """Before the loop over rows. A target that is not valid sets the flag, or is a device-side assertion."""

    @abstractmethod
    def total(
        self, tensors: Sequence[Buffer], partials: Buffer | Absent, results: Callable[..., Mapping[Buffer, Expr]]
    ) -> None:
        """Sums tensors that have an element for each row. `results` makes single values of those sums."""


def times(term: Term, tensor: Buffer | Absent) -> Term:
    return term if tensor is ABSENT else lambda at: term(at) * at(tensor)


def present(tensors: Sequence[Buffer | Absent]) -> list[Buffer]:
    return [each for each in tensors if each is not ABSENT]


def wanted(values: Mapping[Buffer | Absent, Term] | None) -> list[tuple[Buffer, Term]]:
    return [(tensor, value) for tensor, value in (values or {}).items() if tensor is not ABSENT]


def store(buffer: Buffer, index: Sequence[Index], value: Expr) -> None:
    """`buffer[index] = value`. A macro would rename the buffer, and tensors are known by their names."""
    T.buffer_store(buffer, value, list(index))


@contextmanager
def when(condition: Expr | bool) -> Iterator[None]:
    """An `if` of the kernel. It is left out if the condition is True."""
    if condition is True:
        yield
    else:
        with T.If(condition), T.Then():
            yield
