"""The main loop: a block for each multiprocessor, whose warps have one role each and meet only at barriers.

One thread, the *loader*, fills a ring of stages through TMA. It runs ahead into the next job, so the ring is full again
when an epilogue ends. The warpgroups multiply from the ring. They either share each tile, or `alternate`: each then has
tiles of its own, and the tensor cores work for one while the other is in its epilogue.

A barrier flips its parity each time that everyone has arrived, so its n-th use waits for the parity `n % 2`.
"""

from collections.abc import Sequence

import tilelang.language as T

from ..buffers import once
from ..sizes import WARP
from ..types import Buffer, Expr
from . import boxes, jobs, results, shares, wgmma
from .results import Epilogue
from .tiling import BAND_ROWS, SLAB_BYTES, SLAB_ROWS, WARPGROUP, Tiling


@T.macro
def multiply(tiling: Tiling, left: Buffer, rights: Sequence[Buffer], epilogue: Epilogue, partials: Buffer) -> None:
    """The launches of a product. `partials` has `tiling.partials_shape`, and is needed only if the depth is split."""
    product, stages, cluster = tiling.product, tiling.stages, tiling.cluster
    tensors = (rights, [left]) if tiling.swap else ([left], rights)
    threads, team_warps = (tiling.warpgroups + 1) * WARPGROUP, tiling.team * WARPGROUP // WARP
    destination = epilogue if tiling.splits == 1 else shares.unfinished(partials)
    alloc_cluster_barrier = T.alloc_cluster_barrier if cluster > 1 else T.alloc_barrier

    with T.Kernel(tiling.clusters * cluster, threads=threads, cluster_dims=cluster if cluster > 1 else None) as block:
        T.import_source(wgmma.source(tiling) + results.source(tiling) + epilogue.source)
        left_ring = T.alloc_shared((stages, tiling.rows * product.step_depth), product.dtype)
        right_ring = T.alloc_shared((stages, tiling.columns * product.step_depth), product.dtype)
        slabs = T.alloc_shared((tiling.warps, tiling.slabs, SLAB_BYTES // 4), "uint32") if tiling.is_staged else None
        filled = T.alloc_barrier([1] * stages)  # a stage has arrived
        emptied = alloc_cluster_barrier([cluster * team_warps] * stages)  # every warp is done with it
        if tiling.alternate:
            handed = T.alloc_barrier([team_warps] * 2)  # the other warpgroup has started its last step
        warp = jobs.natural(T.shfl_sync(T.get_thread_binding() // WARP, 0))  # so the compiler knows that lanes agree
        lane = T.get_thread_binding() % WARP
        turns = jobs.turns(tiling, block)
        count = T.alloc_var("int32", init=0)  # of steps: the ring goes on from one job to the next
        T.pdl_sync()  # all of the above may overlap the end of the previous launch
        if tiling.is_split or epilogue.tally:
            T.pdl_trigger()  # lets the launch that adds the shares or the tallies start early

        # The loader.
        if warp >= tiling.warps:
            if tiling.warpgroups > 1:
                T.dec_max_nreg(tiling.registers[0])
            if warp == tiling.warps:  # registers are given up by whole warpgroups, so three of its warps idle
                if T.shuffle_elect(WARP):
                    for turn in T.serial(turns):
                        job = jobs.job(tiling, block, turn)
                        arriving = boxes.stage_bytes(tiling, job)
                        for step in T.unroll(job.steps, unroll_factor=1):  # nvcc would unroll it, and spill
                            stage = T.truncmod(count, stages)
                            depth = (job.first_step + step) * product.step_depth
                            # With the other parity, the first lap of the ring does not wait.
                            T.mbarrier_wait_parity(emptied[stage], ~T.truncdiv(count, stages) & 1)
                            T.mbarrier_arrive_expect_tx(filled[stage], arriving)
                            boxes.fetch(tiling, 0, tensors[0], job, depth, block % cluster, left_ring, stage, filled)
                            boxes.fetch(tiling, 1, tensors[1], job, depth, block % cluster, right_ring, stage, filled)
                            count += 1
                T.sync_warp()

        # The warps that multiply.
        else:
            if tiling.warpgroups > 1:
                T.inc_max_nreg(tiling.registers[1])
            sums = T.alloc_local((tiling.bands, tiling.columns // 2), "float32")
            stored = T.alloc_local((1,), "int32")  # slabs, so far
            stored[0] = 0
            if epilogue.tally:
                epilogue.tally.start()
            rings = once(wgmma.address_of(left_ring)), once(wgmma.address_of(right_ring))
            warpgroup = warp >> 2
            first_band = 0 if tiling.team == 1 else warpgroup * tiling.bands
            for turn in T.serial(turns):
                job = jobs.job(tiling, block, turn)
                if turn % 2 == warpgroup if tiling.alternate else True:
                    place = results.Place(job.row + first_band * BAND_ROWS + (warp & 3) * SLAB_ROWS, *job[1:4])
                    results.prefetch(tiling, destination, place)
                    if product.phases:  # there may be no step
                        for index in T.unroll(tiling.sums):
                            sums[index // (tiling.columns // 2), index % (tiling.columns // 2)] = 0
                    if tiling.alternate:
                        T.mbarrier_wait_parity(handed[warpgroup], (turn + 1) // 2 + 1 & 1)
                    T.warpgroup_fence_operand(sums, num_regs=tiling.sums)
                    for step in T.serial(job.steps):
                        stage = T.truncmod(count + step, stages)
                        T.mbarrier_wait_parity(filled[stage], T.truncdiv(count + step, stages) & 1)
                        if tiling.transposes:  # while the last step is still being multiplied
                            wgmma.transpose(tiling, (left_ring, right_ring), stage, warp)
                        wgmma.multiply(tiling, sums, rings, stage, first_band, step > 0)
                        T.wait_wgmma(1)  # one step stays in flight, so the tensor cores never drain
                        if step > 0:
                            _release(tiling, emptied, count + step - 1)
                    if tiling.alternate and lane == 0:
                        T.mbarrier_arrive(handed[1 - warpgroup])
                    T.wait_wgmma(0)
                    T.warpgroup_fence_operand(sums, num_regs=tiling.sums)
                    if job.steps > 0:
                        _release(tiling, emptied, count + job.steps - 1)
                    if job.steps < product.steps if tiling.splits_tail else False:  # a share of the tail
                        shares.store_tail(tiling, partials, block, place.row, (place.row - job.row) // SLAB_ROWS, sums)
                    else:
                        results.store(tiling, destination, place, sums, slabs, warp, stored)
                count += job.steps
            if epilogue.tally:
                epilogue.tally.finish(*jobs.job(tiling, block, 0)[:2], warp, right_ring)
            if tiling.is_staged:
                T.tma_store_wait(0)  # the slabs must outlive their copies

        if cluster > 1:
            T.cluster_sync()  # a block's barriers must outlive the arrivals of the other

    if tiling.splits > 1:
        shares.add(tiling, epilogue, partials)
    elif tiling.splits_tail:
        shares.add_tail(tiling, epilogue, partials)


@T.macro
def _release(tiling: Tiling, emptied: Buffer, count: Expr) -> None:
    """Tells the loader of each block in the cluster that this warp is done with a stage."""
    lane = T.get_thread_binding() % WARP
    if lane < tiling.cluster:
        T.mbarrier_arrive(emptied[T.truncmod(count, tiling.stages)], lane if tiling.cluster > 1 else None)
