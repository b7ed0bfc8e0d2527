"""The CUDA strategies. Each only chooses its teams; `Grid` gives them their rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.buffers import once
from ...pieces.signatures import ABSENT, Absent
from ...pieces.sizes import ceil_div, is_hopper_or_later
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..c_math import SOURCE
from ..problem import Problem
from ..programs import program
from ..row import Row, Schedule, present, when
from .merging import Cluster, fence
from .row import Span, TeamRow
from .sums import TOTAL_BLOCKS, ColumnSums, finish_columns, finish_total
from .teams import Teams, across, holding, streaming
from .tile import Stages, Tile

_FEW_ROWS_FROM = 1000  # columns. One block then adds up the rows' losses in a small part of the time that they took


def registers(
    workload: Workload, device: Device, steps: int, threads: int, persistent: bool, resident: int, stages: int
) -> PrimFunc:
    return program(Grid(holding(Problem.of(workload), steps, threads, 1, resident * persistent, stages), device))


def cluster(workload: Workload, device: Device, steps: int, blocks: int) -> PrimFunc:
    return program(Grid(holding(Problem.of(workload), steps, 0, blocks), device))


def online(workload: Workload, device: Device, steps: int, threads: int, blocks: int) -> PrimFunc:
    return program(Grid(streaming(Problem.of(workload), steps, threads, blocks), device))


def columns(workload: Workload, device: Device, steps: int, threads: int) -> PrimFunc:
    return program(Grid(across(Problem.of(workload), steps, threads), device))


class Grid(Schedule):
    def __init__(self, teams: Teams, device: Device) -> None:
        super().__init__(teams.problem)
        self.teams, self.device, self.overlaps = teams, device, is_hopper_or_later(device)
        self.count = self.outer * self.problem.inner  # of rows
        self.groups = ceil_div(self.count, teams.per_block)  # of the rows that a block takes at once
        self.required: tuple[Buffer, Callable[[Expr], Expr]] | None = None

    def parts(self) -> Expr:
        return T.min(self.groups, self.teams.most_blocks(self.device))

    def partial_totals(self) -> Buffer | Absent:
        is_needed = self.problem.has_total and self.problem.width < _FEW_ROWS_FROM
        return T.Tensor((2, TOTAL_BLOCKS), "float32") if is_needed else ABSENT

    def rounded(self, value: Expr, dtype: str) -> Expr:
        return value if dtype == "float32" else T.call_pure_extern("float32", f"rowwise_as_{dtype}", value)

    def require(self, target: Buffer, is_valid: Callable[[Expr], Expr], flag: Buffer | Absent) -> None:
        self.required = target, is_valid

    @contextmanager
    def _launch(self, blocks: Expr, has_sequel: bool) -> Iterator[Expr]:
        teams = self.teams
        with T.Kernel(blocks, threads=teams.threads, cluster_dims=teams.blocks if teams.is_cluster else None) as block:
            T.import_source(SOURCE)
            # It bounds the registers. The compiler would otherwise keep the row in float32 too, and halve the blocks.
            with T.annotate_min_blocks_per_sm(teams.resident or teams.fitting_blocks(self.device)):
                if self.overlaps and has_sequel:
                    T.evaluate(T.pdl_trigger())
                yield block

    def rows(
        self,
        matrices: Sequence[Buffer | Absent],
        parameters: Sequence[Buffer | Absent] = (),
        statistics: Sequence[Buffer | Absent] = (),
        column_sums: Sequence[Buffer | Absent] = (),
        partials: Buffer | Absent = ABSENT,
    ) -> Iterator[Row]:
        teams, read, summed = self.teams, present(matrices), present(column_sums)
        blocks = self.parts() if teams.resident else self.groups * teams.blocks
        with self._launch(blocks, has_sequel=bool(summed) or self.problem.has_total) as block:
            thread, rank = T.get_thread_binding(), block % teams.blocks
            lane = rank * teams.lanes + thread % teams.lanes
            in_vectors = [] if teams.is_peeled else present(parameters)
            tile = Tile(self, read, in_vectors, teams.vector, teams.steps, teams.holds_parameters)
            edges = Tile(self, read, [], 1, 1) if teams.is_peeled else None
            cluster = Cluster(teams, rank) if teams.is_cluster else None
            sums = ColumnSums(teams, summed, partials, block) if summed else None
            ring = Stages(tile, present(statistics), teams.stages, teams.threads) if teams.stages > 1 else None

            def locate(turn: Index) -> tuple[Span, Expr | bool]:
                wanted = once((block // teams.blocks + turn * blocks) * teams.per_block + thread // teams.lanes)
                return Span(
                    teams, once(T.min(wanted, self.count - 1)), lane
                ), teams.per_block == 1 or wanted < self.count

            def fetch(turn: Index) -> None:
                assert ring is not None
                with when(block + turn * blocks < self.groups):
                    span, _ = locate(turn)
                    ring.fetch(turn % teams.stages, span.body(0), span.outer)
                T.evaluate(T.ptx_commit_group())

            for turn in range(teams.stages - 1):
                fetch(turn)
            if teams.holds_parameters:
                tile.load_parameters(locate(0)[0].body(0))
            with T.serial(once(ceil_div(once(self.groups - block), blocks)) if teams.resident else 1) as turn:
                span, exists = locate(turn)
                row = TeamRow(self, span, exists, turn, tile, edges, cluster, sums)
                if ring:
                    fetch(turn + teams.stages - 1)  # into the stage that the last turn has emptied
                    T.evaluate(T.ptx_wait_group(teams.stages - 1))
                    fence()
                    row.statistics = ring.take(turn % teams.stages, span.body(0))
                elif teams.tiles == 1:
                    tile.load(span.body(0))
                if edges:
                    edges.load(span.edges())
                yield row
                if self.required:  # last, so that no load waits for it
                    with when(T.And(lane == 0, T.Not(self.required[1](row.value_of(self.required[0]))))):
                        T.evaluate(T.call_extern("void", "rowwise_bad_target"))
            if sums:
                sums.publish(tile, locate(0)[0].body(0))
        if summed:
            finish_columns(partials, self.parts(), summed, self.overlaps)

    def total(
        self, tensors: Sequence[Buffer], partials: Buffer | Absent, results: Callable[..., Mapping[Buffer, Expr]]
    ) -> None:
        finish_total(tensors, None if partials is ABSENT else partials, results, self.overlaps)
