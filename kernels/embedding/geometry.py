"""How a row is divided among CUDA threads, which configs are valid, and the defaults."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ..sizes import WARP, ceil_div
from .problem import Problem, supported

_MOST_HELD = 16  # vectors that a thread loads ahead: 64 registers


@dataclass(frozen=True)
class Layout:
    """A team of `lanes` threads takes one of a row's `tiles`, and each thread `chunks` vectors of `width` elements."""

    width: int
    vectors: int
    lanes: int
    chunks: int

    @classmethod
    def of(cls, problem: Problem, chunks: int) -> Layout:
        width = math.gcd(16 // problem.itemsize, problem.dim)
        if weight := problem.tensors.get("weight"):
            between_rows, between_columns = weight.element_strides
            width = math.gcd(width, between_rows, weight.align // weight.itemsize) if between_columns == 1 else 1
        vectors = problem.dim // width
        return cls(width, vectors, min(1 << (ceil_div(vectors, chunks) - 1).bit_length(), WARP), chunks)

    @property
    def tiles(self) -> int:
        return ceil_div(self.vectors, self.lanes * self.chunks)

    @property
    def overhangs(self) -> bool:
        return self.vectors % (self.lanes * self.chunks) != 0


def cuda_valid(workload: Any, chunks: int, unroll: int = 1) -> bool:
    """A team stays wide enough to read a whole 128-byte line at once."""
    return chunks * unroll <= _MOST_HELD and (chunks == 1 or Layout.of(Problem.of(workload), 1).vectors >= 8 * chunks)


def table_valid(workload: Any, chunks: int) -> bool:
    """Here `unroll` rows are summed one after another, so they take no more registers."""
    return cuda_valid(workload, chunks)


def counted_covers(workload: Any, deterministic: bool) -> bool:
    """Atomics leave a row's lookups in any order. Max mode needs those of one bag side by side."""
    return supported(workload) and not deterministic and Problem.of(workload).mode != "max"


def _chunks(workload: Any) -> int:
    """Finding a row's range costs shuffles and divisions in each thread, so it suits small teams."""
    return 4 if Problem.of(workload).observes and cuda_valid(workload, 4) else 2 if cuda_valid(workload, 8) else 1


def lookups_default(workload: Any) -> dict[str, int]:
    return {"chunks": _chunks(workload), "threads": 128}


def gather_default(workload: Any) -> dict[str, int]:
    return {**lookups_default(workload), "unroll": 4 // _chunks(workload)}


def bags_default(workload: Any) -> dict[str, int]:
    chunks = _chunks(workload)
    return {"chunks": chunks, "unroll": 8 // chunks, "threads": 64}


def table_default() -> dict[str, int]:
    return {"chunks": 1, "unroll": 4, "piece": 64}
