"""How a row is divided among CUDA threads, which configs are valid, and the defaults."""

from __future__ import annotations

import math
from dataclasses import dataclass

from autotune import Workload

from ...pieces.sizes import WARP, ceil_div
from ..problem import Problem, supported

_MOST_HELD = 16  # vectors that a thread loads ahead: 64 registers
_MOST_SCANNED = 256  # lookups; one team adds them all if they are of one row
_MOST_COMPARISONS = 2**24  # of a lookup with a row; they then take about as long as the launches that they save


@dataclass(frozen=True)
class Layout:
    """A row is a run of vectors, cut into tiles. A team of threads takes one tile."""

    width: int  # elements in a vector: up to 16 bytes, as the table's strides and alignment allow
    vectors: int  # in a row
    lanes: int  # threads in a team: a power of two, up to a warp
    chunks: int  # vectors that each thread takes

    @classmethod
    def of(cls, problem: Problem, chunks: int) -> Layout:
        width = math.gcd(16 // problem.itemsize, problem.dim)
        if weight := problem.tensors.get("weight"):
            between_rows, between_columns = weight.element_strides
            width = math.gcd(width, between_rows, weight.align // weight.itemsize) if between_columns == 1 else 1
        vectors = problem.dim // width
        return cls(width, vectors, min(1 << (ceil_div(vectors, chunks) - 1).bit_length(), WARP), chunks)

    @property
    def elements(self) -> int:
        """Those of a tile that each thread holds."""
        return self.chunks * self.width

    @property
    def tiles(self) -> int:
        return ceil_div(self.vectors, self.lanes * self.chunks)

    @property
    def overhangs(self) -> bool:
        """Whether the last tile reaches past the end of the row."""
        return self.vectors % (self.lanes * self.chunks) != 0


def is_valid(workload: Workload, chunks: int, unroll: int = 1) -> bool:
    """A team stays wide enough to read a whole 128-byte line at once."""
    return chunks * unroll <= _MOST_HELD and (chunks == 1 or Layout.of(Problem.of(workload), 1).vectors >= 8 * chunks)


def dense_is_valid(workload: Workload, chunks: int) -> bool:
    """Here `unroll` rows are summed one after another, so they take no more registers."""
    return is_valid(workload, chunks)


def counted_covers(workload: Workload, deterministic: bool) -> bool:
    """Atomics leave a row's lookups in any order. Max mode needs those of one bag side by side."""
    return supported(workload) and not deterministic and Problem.of(workload).mode != "max"


def scan_covers(workload: Workload) -> bool:
    problem = Problem.of(workload)
    lookups = problem.tensors["input"].numel
    comparisons = lookups * problem.rows * Layout.of(problem, 1).tiles
    is_small = lookups <= _MOST_SCANNED and comparisons <= _MOST_COMPARISONS
    return supported(workload) and problem.mode != "max" and is_small


def _chunks(workload: Workload) -> int:
    """Finding a row's range costs shuffles and divisions in each thread, so it suits small teams."""
    return 4 if Problem.of(workload).observes and is_valid(workload, 4) else 2 if is_valid(workload, 8) else 1


def single_row_default(workload: Workload) -> dict[str, int]:
    return {"chunks": _chunks(workload), "threads": 128}


def gather_default(workload: Workload) -> dict[str, int]:
    return {**single_row_default(workload), "unroll": 4 // _chunks(workload)}


def pool_default(workload: Workload) -> dict[str, int]:
    chunks = _chunks(workload)
    return {"chunks": chunks, "unroll": 8 // chunks, "threads": 64}


def scan_default() -> dict[str, int]:
    return {"chunks": 1, "unroll": 8, "threads": 128}


def dense_default() -> dict[str, int]:
    return {"chunks": 1, "unroll": 4, "piece": 64}
