"""The `rows` strategy, for depthwise convolutions with tall kernels: `planes`, with rows in place of channels.

No channels share a load in a depthwise convolution. So registers hold the sums of several rows of one channel, and a
row of the source is loaded once for a whole column of taps.
"""

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.sizes import ceil_div
from ...pieces.types import PrimFunc
from ..problem import problem_of
from .bands import VECTOR, is_worth_threads
from .configs import RowSizes
from .packing import Packed, pack_filters
from .tasks import tasks
from .tensors import Floats, stored
from .totals import add_to_totals, new_totals, write_totals
from .vectors import SOURCE, spread, zero_vectors


def rows(workload: Workload, device: Device, band: int, height: int, vectors: int) -> PrimFunc:
    """The forward pass or the input's gradient. Registers hold up to `height` rows of `vectors` vectors of sums."""
    problem = problem_of(workload)
    sizes = RowSizes(problem, band, height, vectors)
    parallel = is_worth_threads(problem, device)
    (taps_down, taps_across), dilation, pitch = problem.kernel, problem.dilation[1], sizes.band.pitch
    register_tiles = (sizes.tiles, sizes.band.height // sizes.height, sizes.across // sizes.width)

    @T.prim_func
    def main(
        source: stored(problem.source),  # input (N, C, H, W), or grad_out for the input's gradient
        weight: stored(problem.weight),  # (K, 1, R, S)
        bias: stored(problem.bias),  # (K,)
        result: stored(problem.result),  # out (N, K, P, Q), or grad_input
        filters: T.Tensor(sizes.scratch, "float32"),  # (result's channels, source's channels, taps, 1)
    ) -> None:
        sources, results = Floats(source, problem.source), Floats(result, problem.result)
        weights, biases = Floats(weight, problem.weight), Floats(bias, problem.bias) if problem.bias else None

        with T.attr(0, "pragma_import_c", SOURCE):
            pack_filters(sizes, weights, filters, parallel)

            for sample, group, band, chunk in tasks(*sizes.counts, parallel=parallel):
                packed = Packed(sizes.band, sources, sizes.depth, reused=False)
                totals = new_totals(sizes)
                for block in T.serial(ceil_div(sizes.sources, sizes.depth)):
                    depth = T.min(sizes.depth, sizes.sources - block * sizes.depth)
                    packed.load(sample, group * sizes.sources + block * sizes.depth, depth, band * sizes.band.height)
                    first = (group * sizes.chunks + chunk) * sizes.tiles
                    for own, down, across in T.grid(*register_tiles):
                        sums = zero_vectors(sizes.height, sizes.width)
                        start = down * sizes.height * pitch + across * sizes.width * VECTOR
                        for channel, x in T.grid(depth, taps_across):
                            # Unrolled, so that the compiler sees which loads are the same: those with one `i + y`.
                            for y in T.unroll(taps_down, explicit=True):
                                for i, j, each in sums:
                                    offset = start + (i + y) * pitch + x * dilation + j * VECTOR
                                    tap = (first + own, block * sizes.depth + channel, y * taps_across + x, 0)
                                    each[0] += spread(filters[tap]) * packed.vector(channel, offset)
                        for i, j, each in sums:
                            add_to_totals(sizes, totals, own * sizes.band.length + start + i * pitch + j * VECTOR, each)
                corner = (sample, group * sizes.results + chunk * sizes.chunk, band * sizes.band.height)
                write_totals(sizes, totals, biases, results, corner)

    return main
