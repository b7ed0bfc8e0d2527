"""The product on an H100: warps with one role each, which meet only at barriers in shared memory.

The *loader* warp fills a ring of `stages` tiles through TMA, and `threads` threads multiply from it. The *storer* warp
brings in the tile's addend meanwhile, and sends its result out while the next tile is being multiplied. So the tensor
cores wait for neither, and this wins wherever TMA can read the operands.

A barrier flips its parity each time that everyone has arrived, so its n-th use waits for the parity `n % 2`.
"""

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from autotune import Device, Workload

from ...pieces.signatures import ABSENT, tensor
from ...pieces.sizes import WARP, ceil_div
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..operands import Epilogue, oriented, runs_of
from ..problem import Matrix, Problem, Specs, Vector
from . import tf32
from .configs import Tiling
from .jobs import add_shares, place, store


def hopper(
    workload: Workload,
    device: Device,
    rows: int,
    columns: int,
    depth: int,
    stages: int,
    threads: int,
    swizzle: int,
    splits: int,
    persistent: bool,
    cluster: int,
) -> PrimFunc:
    problem, specs = Problem.of(workload), Specs.of(workload)
    tiling = Tiling(problem, device, rows, columns, depth, stages, threads, swizzle, splits, persistent, cluster)
    jobs, steps, is_staged = tiling.jobs, tiling.steps, tiling.is_staged
    # A persistent grid has more jobs than blocks, except perhaps at the small end of a range of rows.
    blocks = tiling.most_blocks if persistent and problem.varies == "rows" else tiling.blocks
    turns = ceil_div(jobs, blocks) if persistent else 1
    all_threads = threads + WARP * (2 if is_staged else 1)
    ring_dtype = T.tfloat32 if problem.dtype == "float32" else problem.dtype
    transposed = problem.left.transposed, problem.right.transposed
    uses_wgmma = rows >= 64  # its smallest tile
    # The blocks of a cluster lie below each other, so one fetches the right operand for all.
    receivers = 2**cluster - 1 if cluster > 1 else None
    alloc_cluster_barrier = T.alloc_cluster_barrier if cluster > 1 else T.alloc_barrier

    @T.prim_func
    def main(
        addend: tensor(specs.addend),  # of addmm: (m, n), or broadcast to it
        left: tensor(specs.left),  # (m, k)
        right: tensor(specs.right),  # (k, n)
        bias: tensor(specs.bias),  # of linear: (n,)
        out: tensor(specs.out),  # (m, n)
        partials: T.Tensor(tiling.partials_shape, "float32") if splits > 1 else ABSENT,
        beta: T.float32 if specs.addend else ABSENT,
        alpha: T.float32 if specs.addend else ABSENT,
    ) -> None:
        epilogue = Epilogue(problem, out, addend, bias, beta, alpha)
        with T.Kernel(blocks, threads=all_threads, cluster_dims=cluster if cluster > 1 else None) as block:
            left_ring = T.alloc_shared((stages, *oriented(problem.left, rows, depth)), ring_dtype)
            right_ring = T.alloc_shared((stages, *oriented(problem.right, depth, columns)), ring_dtype)
            sums = T.alloc_fragment((rows, columns), "float32")
            filled = T.alloc_barrier([WARP] * stages)  # a stage has arrived
            emptied = alloc_cluster_barrier([cluster * threads // WARP] * stages)  # every warp is done with it
            if is_staged:
                staged = T.alloc_shared((rows, columns), problem.dtype)  # the addend's tile, and then the result's
                T.annotate_layout({staged: make_swizzled_layout(staged)})
                prepared = T.alloc_barrier([WARP])  # the last result has left, and the addend has arrived
                finished = T.alloc_barrier([threads])  # the result is in `staged`
                if isinstance(problem.addend, Vector):
                    edge = T.alloc_shared((rows if problem.addend.down else columns,), "float32")
            thread = T.get_thread_binding()
            if tiling.overlaps:
                T.pdl_trigger()  # lets the launch that adds the shares start early

            # The warps that multiply.
            if thread < threads:
                for turn in T.serial(turns):
                    job = turn * blocks + block
                    if job < jobs:
                        row, column, share = place(tiling, job)
                        if not uses_wgmma:
                            T.clear(sums)
                        for step in T.serial(steps):
                            count = turn * steps + step  # the ring goes on from one job to the next
                            stage = count % stages
                            T.mbarrier_wait_parity(filled[stage], count // stages % 2)
                            tiles = left_ring[stage, :, :], right_ring[stage, :, :]
                            if uses_wgmma:
                                T.wgmma_gemm(*tiles, sums, *transposed, T.GemmWarpPolicy.FullRow, clear_accum=step == 0)
                                T.wait_wgmma(1)  # one step stays in flight, so the tensor cores never drain
                                if step > 0:
                                    _release(tiling, emptied, count - 1)
                            else:
                                T.gemm(*tiles, sums, *transposed, T.GemmWarpPolicy.FullCol)
                                T.sync_warp()
                                _release(tiling, emptied, count)
                        if uses_wgmma:
                            T.wait_wgmma(0)
                            T.warpgroup_fence_operand(sums, num_regs=rows * columns // threads)
                            _release(tiling, emptied, (turn + 1) * steps - 1)

                        if is_staged:
                            T.mbarrier_wait_parity(prepared[0], turn % 2)
                            if isinstance(problem.addend, Matrix):
                                for down, across in T.Parallel(rows, columns):
                                    sums[down, across] = epilogue.result(sums[down, across], staged[down, across])
                            elif isinstance(problem.addend, Vector):
                                for down, across in T.Parallel(rows, columns):
                                    sums[down, across] = epilogue.result(
                                        sums[down, across], edge[down if problem.addend.down else across]
                                    )
                            T.copy(sums, staged)
                            T.fence_proxy_async()  # so that TMA sees what the threads wrote
                            T.mbarrier_arrive(finished[0])
                        else:
                            for down, across in T.Parallel(rows, columns):
                                spot = row + down, column + across
                                store(tiling, epilogue, partials, *spot, share, sums[down, across])

            # The loader.
            elif thread < threads + WARP:
                for turn in T.serial(turns):
                    job = turn * blocks + block
                    if job < jobs:
                        row, column, share = place(tiling, job)
                        for step in T.serial(steps):
                            count = turn * steps + step
                            start = (share * steps + step) * depth
                            stage = count % stages
                            # With the other parity, the first lap of the ring does not wait.
                            T.mbarrier_wait_parity(emptied[stage], (count // stages + 1) % 2)
                            _fetch(problem.right, right, start, column, right_ring, stage, filled, receivers)
                            _fetch(problem.left, left, row, start, left_ring, stage, filled, None)
                            T.mbarrier_arrive(filled[stage])

            # The storer.
            elif is_staged:
                for turn in T.serial(turns):
                    job = turn * blocks + block
                    if job < jobs:
                        row, column, share = place(tiling, job)
                        if isinstance(problem.addend, Matrix):
                            source = runs_of(problem.addend, epilogue.addend)
                            T.tma_copy(source[row, column], staged, barrier=prepared[0], eviction_policy="evict_first")
                        elif isinstance(problem.addend, Vector):
                            _fetch_edge(epilogue, edge, row, column)
                        T.mbarrier_arrive(prepared[0])
                        T.mbarrier_wait_parity(finished[0], turn % 2)
                        T.tma_copy(staged, epilogue.out[row, column])
                        T.tma_store_wait()
                        T.sync_warp()

            if cluster > 1:
                T.cluster_sync()  # a block's barriers must outlive the arrivals of the others

        if splits > 1:
            add_shares(tiling, epilogue, partials)

    return main


@T.macro
def _fetch(
    matrix: Matrix,
    operand: Buffer,
    down: Index,
    across: Index,
    ring: Buffer,
    stage: Index,
    filled: Buffer,
    receivers: int | None,
) -> None:
    """TMA fills a stage from row `down` and column `across` on. `receivers` has a bit for each block to get it."""
    run, start = oriented(matrix, down, across)
    _, height, width = ring.shape
    if operand.dtype == "float32":
        tf32.tma_copy(matrix, operand, run, start, ring, stage, filled, receivers)
    else:
        runs = runs_of(matrix, operand)
        T.tma_copy(
            runs[run : run + height, start : start + width],
            ring[stage, :, :],
            barrier=filled[stage],
            cluster_mask=receivers,
        )


@T.macro
def _release(tiling: Tiling, emptied: Buffer, count: Expr) -> None:
    """Tells the loader of each block in the cluster that this warp is done with a stage."""
    lane = T.get_thread_binding() % WARP
    if lane < tiling.cluster:
        T.mbarrier_arrive(emptied[count % tiling.stages], lane if tiling.cluster > 1 else None)


@T.macro
def _fetch_edge(epilogue: Epilogue, edge: Buffer, row: Index, column: Index) -> None:
    """One warp reads the tile's part of an addend that is the same in every row, or in every column."""
    problem = epilogue.problem
    for part in T.unroll(ceil_div(int(edge.shape[0]), WARP)):
        spot = part * WARP + T.get_thread_binding() % WARP
        if spot < edge.shape[0]:
            inside = T.min(row + spot, problem.rows - 1), T.min(column + spot, problem.columns - 1)
            edge[spot] = T.cast(epilogue.addend_at(*inside), "float32")
