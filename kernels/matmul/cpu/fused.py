"""`blocked`, with a formula for its epilogue and perhaps two weights."""

from functools import partial

import tilelang.language as T

from autotune import Workload

from ...pieces.buffers import alias, opaque, own_buffers_if, zeros
from ...pieces.halves import as_stored, narrow, widen
from ...pieces.hopper.results import Input
from ...pieces.sizes import ceil_div
from ...pieces.types import Expr, Index, PrimFunc
from ...pointwise.formula.c_math import SOURCE
from ...pointwise.signature import declare_scalars
from .. import fused_kernel
from ..epilogues import FusedProduct
from ..problem import first_product
from .blocked import MULTIPLY_ADD, Tile, multiply_part, new_patch
from .configs import Blocking
from .results import with_options


def blocked(
    fused: FusedProduct, workload: Workload, rows: int, columns: int, depth: int, lanes: int, parallel: bool
) -> PrimFunc:
    blocking = Blocking.of(first_product(fused.plain(workload)), rows, columns, depth, lanes, parallel)
    problem, rows, columns, depth = blocking.problem, blocking.rows, blocking.columns, blocking.depth
    tiles, shape = blocking.tiles[0] * blocking.tiles[1], (problem.rows, problem.columns)
    dtype = fused.out(workload).dtype

    def element(source: Input, name: str, row: Index, column: Index) -> Expr:
        stored, kind = source.at(shape, row, column), workload[name].dtype
        return opaque(T.cast(stored, "float32") if kind == "bool" else widen(stored, kind))

    @T.prim_func
    def main() -> None:
        tensors = fused_kernel.declare(fused, workload, as_stored)
        function = partial(fused_kernel.results, fused, workload, declare_scalars(fused.formula), False)
        inputs = list(zip(fused_kernel.inputs_of(fused, workload, tensors), fused.added, strict=True))
        rights = [tensors[each.weight] for each in fused.factors]
        outputs = [alias(tensors[name], shape, tensors[name].dtype) for name in fused.outputs(workload)]
        with T.Kernel(tiles if parallel else 1) as outer:
            T.import_source(MULTIPLY_ADD + SOURCE)
            own_buffers_if(True)  # the formula has registers, which TileLang would hoist at any size
            for inner in T.serial(1 if parallel else tiles):
                index = outer + inner
                tile = Tile.at(blocking, index)
                packed = zeros(rows * depth, "float32"), zeros(columns * depth, "float32")
                totals = [zeros(rows * columns, "float32") for _ in rights]
                patch = new_patch(blocking)
                for part in T.serial(ceil_div(problem.depth, depth)):
                    multiply_part(blocking, tensors[fused.input], rights, packed, patch, totals, tile, part)
                for row in T.serial(rows):
                    if tile.row + row < problem.rows:
                        for column in T.serial(min(columns, problem.columns) if parallel else tile.columns):
                            place = tile.row + row, tile.column + column
                            sums = [each[row * columns + column] for each in totals]
                            values = function(*sums, *(element(*each, *place) for each in inputs))
                            for output, value in zip(outputs, [opaque(each) for each in values], strict=True):
                                output[place] = narrow(value, dtype)

    return with_options(main, problem, parallel)
