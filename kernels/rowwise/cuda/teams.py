"""How threads share the rows. It does not import TileLang.

A *team* takes one row at a time: `lanes` neighbouring threads, in each of `blocks` blocks. Each thread loads `steps`
vectors at once, which make its *tile*. If one tile covers the row, the row stays in registers between the passes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from autotune import Device

from ...pieces.sizes import WARP, ceil_div, is_hopper_or_later
from ..problem import Problem

_LEAST_PEELED = 128  # columns
_MOST_PARTIAL_BYTES = 64 << 20
_MOST_WIDENED = 32  # elements of a thread
_UNIT_REGISTERS = 65536  # on every card
_SPARE_REGISTERS = 24  # for indices, sums and the element at hand


@dataclass(frozen=True)
class Teams:
    problem: Problem
    vector: int  # elements in a load
    steps: int
    lanes: int
    threads: int
    blocks: int = 1
    resident: int = 0  # blocks on a multiprocessor, which loop over the rows; 0: each team has one row
    stages: int = 1  # rows that a team has in shared memory, or on their way there; 1: none

    @property
    def size(self) -> int:
        return self.lanes * self.blocks

    @property
    def per_block(self) -> int:
        return self.threads // self.lanes

    @property
    def is_peeled(self) -> bool:
        """Rows start anywhere within a vector, so a few elements at each end are taken singly."""
        return self.problem.width % self.vector > 0

    @property
    def vectors(self) -> int:
        """The most in a row."""
        return self.problem.width // self.vector

    @property
    def least_vectors(self) -> int:
        return (self.problem.width - self.vector + 1) // self.vector if self.is_peeled else self.vectors

    @property
    def tiles(self) -> int:
        return ceil_div(self.vectors, self.size * self.steps)

    @property
    def is_cluster(self) -> bool:
        return self.blocks > 1 and self.problem.reduces

    @property
    def holds_parameters(self) -> bool:
        """A thread meets the same columns in each of its rows."""
        return self.tiles == 1 and not self.is_peeled and self.resident > 0

    @property
    def stays_packed(self) -> bool:
        """Whether each pass widens the 16-bit floats again. That costs instructions, and halves their registers."""
        if self.resident:
            return self._registers(is_packed=False) * self.threads * self.resident > _UNIT_REGISTERS
        return self.steps * self.vector * len(self.problem.read) > _MOST_WIDENED

    @property
    def registers(self) -> int:
        """An estimate, for a thread."""
        return self._registers(self.stays_packed or not self.problem.reduces)

    def _registers(self, is_packed: bool) -> int:
        problem = self.problem
        sizes = [spec.itemsize if is_packed else 4 for spec in problem.read]
        sizes += [spec.itemsize for spec in problem.parameters] * (self.holds_parameters or problem.is_backward)
        sizes += [4] * problem.column_sums * (self.tiles == 1)
        passing = 8 * len(problem.parameters) * (not self.holds_parameters) + 8 * (self.resident > 0 or self.is_peeled)
        return self.steps * sum(ceil_div(self.vector * size, 4) for size in sizes) + passing + _SPARE_REGISTERS

    @property
    def shared_bytes(self) -> int:
        problem, elements = self.problem, self.steps * self.vector
        staged = (sum(elements * spec.itemsize for spec in problem.read) + 8) * self.stages * (self.stages > 1)
        merged = 4 * elements * (problem.column_sums > 0 and self.per_block > 1)
        return self.threads * (staged + merged) + 2048

    def most_blocks(self, device: Device) -> int:
        """Of a persistent grid. Each block leaves a row of partial sums."""
        row_bytes = max(4 * self.problem.width * self.problem.column_sums, 1)
        return max(min(self.resident * device.units, _MOST_PARTIAL_BYTES // row_bytes), 1)

    def fitting_blocks(self, device: Device) -> int:
        """How many a multiprocessor can hold."""
        by_registers = device.registers_per_unit // (self.threads * ceil_div(self.registers, 8) * 8)
        by_memory = device.shared_bytes_per_unit // (self.shared_bytes + 1024)
        return min(by_registers, by_memory, device.threads_per_unit // self.threads, 16)

    def fits(self, device: Device) -> bool:
        problem = self.problem
        can_stage = self.resident and self.tiles == 1 and not self.is_peeled and self.vector > 1
        # A launch that follows a cluster's can fail, and both of these need a second one.
        can_cluster = is_hopper_or_later(device) and not (problem.has_total or problem.column_sums)
        return (
            self.lanes <= self.threads <= 1024
            and self.registers <= 240
            and self.fitting_blocks(device) >= max(self.resident, 1)
            and (self.stages == 1 or bool(can_stage))
            and (not self.is_cluster or can_cluster)
            and (self.blocks == 1 or (self.per_block == 1 and not self.resident))
            and (not problem.column_sums or (self.resident > 0 and (self.tiles == 1 or self.per_block == 1)))
            and problem.rows * self.blocks < 2**31
        )


def vector_of(problem: Problem) -> int:
    """16 bytes of the widest matrix, so that a warp's accesses to each have no gaps."""
    full = 16 // max(spec.itemsize for spec in (*problem.read, *problem.written))
    if problem.inner > 1:
        return 1
    can_peel = problem.width >= _LEAST_PEELED and not problem.column_sums
    return full if can_peel else math.gcd(full, problem.width)


def holding(problem: Problem, steps: int, threads: int, blocks: int = 1, resident: int = 0, stages: int = 1) -> Teams:
    """The smallest teams that hold a row in at most `steps` vectors for each thread. A block has about `threads`."""
    vector = vector_of(problem)
    vectors = problem.width // vector
    at_ends = 2 * vector * (problem.width % vector > 0)  # each takes a lane
    least = max(ceil_div(vectors, steps * blocks), at_ends)
    lanes = ceil_div(least, WARP) * WARP if least > WARP or blocks > 1 else 1 << (least - 1).bit_length()
    threads = lanes if blocks > 1 else lanes * max(threads // lanes, 1)
    return Teams(problem, vector, ceil_div(vectors, lanes * blocks), lanes, threads, blocks, resident, stages)


def streaming(problem: Problem, steps: int, threads: int, blocks: int = 1) -> Teams:
    """A team is whole blocks, and reads its row once in each pass."""
    resident = max(512 // threads, 1) if problem.column_sums else 0
    return Teams(problem, vector_of(problem), steps, threads, threads, blocks, resident)


def across(problem: Problem, steps: int, threads: int) -> Teams:
    """A team is one thread. Neighbouring rows lie side by side in memory, so a warp's loads still coalesce."""
    return Teams(problem, 1, min(steps, problem.width), 1, threads)
