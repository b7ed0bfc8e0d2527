"""The Hopper strategy: warps with one job each, which meet only at barriers in shared memory.

One warp fills a ring of stages through TMA, and `threads` threads multiply from it. Another warp brings in the tile's
addend meanwhile, and sends its result out while the next tile is being multiplied.
"""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline
from tilelang.layout import make_swizzled_layout

from ..sizes import WARP, ceil_div
from . import cuda_tf32
from .cuda_geometry import is_staged
from .cuda_jobs import Results, overlaps, place, tiled_program
from .cuda_tiling import Tiling
from .operands import oriented, runs_of
from .problem import Matrix, Vector


class Block:
    def __init__(self, tiling: Tiling, results: Results, index: Any) -> None:
        self.tiling, self.results, self.index, self.problem = tiling, results, index, tiling.problem
        problem, stages = tiling.problem, tiling.stages
        self.dtype = T.tfloat32 if problem.itemsize == 4 else problem.dtype
        self.left = T.alloc_shared((stages, *oriented(problem.left, tiling.rows, tiling.depth)), self.dtype)
        self.right = T.alloc_shared((stages, *oriented(problem.right, tiling.depth, tiling.columns)), self.dtype)
        self.sums = T.alloc_fragment((tiling.rows, tiling.columns), "float32")
        self.filled = T.alloc_barrier([WARP] * stages)
        allocate = T.alloc_cluster_barrier if tiling.cluster > 1 else T.alloc_barrier
        self.emptied = allocate([tiling.cluster * tiling.threads // WARP] * stages)
        if is_staged(tiling):
            self.staged = T.alloc_shared((tiling.rows, tiling.columns), problem.dtype)
            T.annotate_layout({self.staged: make_swizzled_layout(self.staged)})
            self.prepared, self.finished = T.alloc_barrier([WARP]), T.alloc_barrier([tiling.threads])
            if isinstance(problem.addend, Vector):
                self.edge = T.alloc_shared((tiling.rows if problem.addend.down else tiling.columns,), "float32")

    @inline
    def for_each_job(self, work: Any) -> None:
        tiling = self.tiling
        for turn in T.serial(ceil_div(tiling.jobs, tiling.blocks)):
            job = turn * tiling.blocks + self.index
            if job < tiling.jobs:
                row, column, share = place(tiling, job)
                work(turn, row, column, share)

    def _fetch(self, matrix: Matrix, ring: Any, stage: Any, down: Any, across: Any, mask: int | None = None) -> Any:
        (run, start), (_, height, width) = oriented(matrix, down, across), ring.shape
        if self.problem.itemsize == 4:
            tensor = self.results.buffers[matrix.name]
            return cuda_tf32.tma_copy(matrix, tensor, run, start, ring, stage, self.filled, mask)
        source = runs_of(matrix, self.results.buffers)[run : run + height, start : start + width]
        return T.tma_copy(source, ring[stage, :, :], barrier=self.filled[stage], cluster_mask=mask)

    @inline
    def load(self, turn: Any, row: Any, column: Any, share: Any) -> None:
        tiling = self.tiling
        # The blocks of a cluster lie below each other, so one fetches the right operand for all.
        mask = 2**tiling.cluster - 1 if tiling.cluster > 1 else None
        for step in T.serial(tiling.steps):
            count, start = turn * tiling.steps + step, (share * tiling.steps + step) * tiling.depth
            stage = count % tiling.stages
            T.mbarrier_wait_parity(self.emptied[stage], (count // tiling.stages + 1) % 2)
            self._fetch(self.problem.right, self.right, stage, start, column, mask)
            self._fetch(self.problem.left, self.left, stage, row, start)
            T.mbarrier_arrive(self.filled[stage])

    @inline
    def _release(self, count: Any) -> None:
        lane = T.get_thread_binding() % WARP
        if lane < self.tiling.cluster:
            T.mbarrier_arrive(self.emptied[count % self.tiling.stages], lane if self.tiling.cluster > 1 else None)

    @inline
    def multiply(self, turn: Any, row: Any, column: Any, share: Any) -> None:
        tiling, flags = self.tiling, (self.problem.left.transposed, self.problem.right.transposed)
        if tiling.rows < 64:
            T.clear(self.sums)
        for step in T.serial(tiling.steps):
            count = turn * tiling.steps + step
            stage = count % tiling.stages
            T.mbarrier_wait_parity(self.filled[stage], count // tiling.stages % 2)
            if tiling.rows < 64:
                T.gemm(self.left[stage, :, :], self.right[stage, :, :], self.sums, *flags, T.GemmWarpPolicy.FullCol)
                T.sync_warp()
                self._release(count)
            else:
                T.wgmma_gemm(
                    self.left[stage, :, :],
                    self.right[stage, :, :],
                    self.sums,
                    *flags,
                    T.GemmWarpPolicy.FullRow,
                    step == 0,
                )
                # One step stays in flight, so the tensor cores never drain.
                T.wait_wgmma(1)
                if step > 0:
                    self._release(count - 1)
        if tiling.rows >= 64:
            T.wait_wgmma(0)
            T.warpgroup_fence_operand(self.sums, num_regs=tiling.rows * tiling.columns // tiling.threads)
            self._release((turn + 1) * tiling.steps - 1)
        if not is_staged(tiling):
            for down, across in T.Parallel(tiling.rows, tiling.columns):
                self.results.store(row + down, column + across, share, self.sums[down, across])
        else:
            self._stage_result(turn)

    def _staged_addend(self, down: Any, across: Any) -> Any:
        addend = self.problem.addend
        if isinstance(addend, Vector):
            return self.edge[down if addend.down else across]
        return addend and self.staged[down, across]

    @inline
    def _stage_result(self, turn: Any) -> None:
        T.mbarrier_wait_parity(self.prepared[0], turn % 2)
        if self.problem.addend is not None:
            for down, across in T.Parallel(self.tiling.rows, self.tiling.columns):
                self.sums[down, across] = self.results.result(
                    self.sums[down, across], self._staged_addend(down, across)
                )
        T.copy(self.sums, self.staged)
        T.fence_proxy_async()
        T.mbarrier_arrive(self.finished[0])

    @inline
    def deliver(self, turn: Any, row: Any, column: Any, share: Any) -> None:
        problem, addend = self.problem, self.problem.addend
        if isinstance(addend, Matrix):
            source = runs_of(addend, self.results.buffers)
            T.tma_copy(source[row, column], self.staged, barrier=self.prepared[0], eviction_policy="evict_first")
        elif isinstance(addend, Vector):
            for part in T.unroll(ceil_div(int(self.edge.shape[0]), WARP)):
                spot = part * WARP + T.get_thread_binding() % WARP
                if spot < self.edge.shape[0]:
                    inside = T.min(row + spot, problem.rows - 1), T.min(column + spot, problem.columns - 1)
                    self.edge[spot] = T.cast(self.results.addend(*inside), "float32")
        T.mbarrier_arrive(self.prepared[0])
        T.mbarrier_wait_parity(self.finished[0], turn % 2)
        T.tma_copy(self.staged, self.results.out[row, column])
        T.tma_store_wait()
        T.sync_warp()


@T.macro
def _launch(tiling: Tiling, results: Results) -> None:
    threads = tiling.threads + WARP * (2 if is_staged(tiling) else 1)
    with T.Kernel(tiling.blocks, threads=threads, cluster_dims=tiling.cluster if tiling.cluster > 1 else None) as index:
        block, thread = Block(tiling, results, index), T.get_thread_binding()
        if overlaps(tiling):
            T.pdl_trigger()
        if thread < tiling.threads:
            block.for_each_job(block.multiply)
        elif thread < tiling.threads + WARP:
            block.for_each_job(block.load)
        elif is_staged(tiling):
            block.for_each_job(block.deliver)
        if tiling.cluster > 1:
            T.cluster_sync()  # a block's barriers must outlive the arrivals of the others


def hopper(workload: Any, **facts: Any) -> Any:
    return tiled_program(workload, Tiling.of(workload, **facts), _launch)
