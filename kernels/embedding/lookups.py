"""What the kernels of both devices share: their parameters, and what each lookup refers to."""

from collections.abc import Callable, Mapping
from typing import Any

import tilelang.language as T

from autotune import TensorSpec

from ..pieces.program import Buffers, program
from .problem import Problem


def wide(value: Any) -> Any:
    return T.cast(value, "int64")


def within(value: Any, limit: Any) -> Any:
    return T.And(value >= 0, value < limit)


class Lookups:
    """A problem with its run-time sizes. Tensors that are shaped like the indices are flat."""

    buffers: Buffers

    def __init__(self, workload: Any) -> None:
        self.problem = Problem.of(workload)
        self.scalars = ["eps"] if self.problem.quant_max is not None else []
        self.count = T.dynamic("count")
        self.bags = self.count if self.problem.mode is None else T.dynamic("bags")

    @property
    def elements(self) -> Any:
        return wide(self.count) * self.problem.dim

    def floats(self, rows: Any) -> TensorSpec:
        return TensorSpec((rows, self.problem.dim), self.problem.dtype)

    def bag_outputs(self) -> dict[str, TensorSpec]:
        shapes = {"bag_of": (self.count,), "sizes": (self.bags,), "argmax": (self.bags, self.problem.dim)}
        names = ["bag_of", "sizes", *["argmax"] * (self.problem.mode == "max")]
        return {"out": self.floats(self.bags)} | {
            name: TensorSpec(shapes[name], self.problem.index_dtype) for name in names
        }

    def program(
        self,
        body: Callable[[], None],
        others: Mapping[str, TensorSpec],
        declare: Callable[[TensorSpec], TensorSpec] = lambda spec: spec,
    ) -> Any:
        """`others` are the outputs and the scratch buffers."""
        problem = self.problem
        shapes = {
            **dict.fromkeys(("input", "bag_of", "per_sample_weights"), (self.count,)),
            **dict.fromkeys(("grad_out", "argmax"), (self.bags, problem.dim)),
            "sizes": (self.bags,),
            "offsets": (T.dynamic("edges"),),
            "grad": (self.count if problem.sparse else problem.rows, problem.dim),
        }
        tensors = {
            name: TensorSpec(shapes[name], spec.dtype) if name in shapes else spec
            for name, spec in problem.tensors.items()
        } | dict(others)

        def run(buffers: Buffers) -> None:
            # A macro would rename a bare size, and the launch finds each by its name.
            self.buffers, self.count, self.bags = buffers, self.count & (2**31 - 1), self.bags & (2**31 - 1)
            body()

        return program({name: declare(spec) for name, spec in tensors.items()}, self.scalars, run)

    def edge(self, bag: Any) -> Any:
        """Where a bag starts, or for `bags` where the last one ends. It is unchecked, and int64."""
        if "offsets" not in self.buffers:
            return wide(bag) * wide(T.truncdiv(self.count, self.bags))
        if self.problem.include_last_offset:
            return wide(self.buffers["offsets"][bag])
        return T.Select(bag < self.bags, wide(self.buffers["offsets"][T.min(bag, self.bags - 1)]), wide(self.count))

    def spans_a_bag(self, bag: Any, begin: Any, end: Any) -> Any:
        return T.And(T.And(T.Or(bag > 0, begin == 0), begin >= 0), T.And(begin <= end, end <= wide(self.count)))

    def is_row(self, index: Any) -> Any:
        return within(index, self.problem.rows)

    def counts(self, index: Any) -> Any:
        """Whether it is a row, and not the padding."""
        padding = self.problem.padding
        return self.is_row(index) if padding < 0 else T.And(self.is_row(index), index != padding)

    def has_bag(self, position: Any) -> Any:
        return T.bool(True) if self.problem.mode is None else within(self.buffers["bag_of"][position], self.bags)

    def contributes(self, position: Any) -> Any:
        return T.And(self.has_bag(position), self.counts(self.buffers["input"][position]))

    def bag(self, position: Any) -> Any:
        """The row of `grad_out` that a lookup gets. One with no bag gives 0, so that it is safe to read."""
        if self.problem.mode is None:
            return position
        return T.Select(self.has_bag(position), T.cast(self.buffers["bag_of"][position], "int32"), 0)

    def row(self, position: Any) -> Any:
        """Likewise, 0 if it is out of range."""
        index = self.buffers["input"][position]
        return T.Select(self.is_row(index), T.cast(index, "int32"), 0)

    def factor(self, position: Any, as_float: Callable[[Any], Any]) -> Any:
        """What a lookup's row is multiplied by, on the way into its bag."""
        if self.problem.weighted:
            return as_float(self.buffers["per_sample_weights"][position])
        if self.problem.mode == "mean":
            return 1 / T.cast(T.max(self.buffers["sizes"][self.bag(position)], 1), "float32")
        return T.float32(1)
