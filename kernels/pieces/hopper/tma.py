"""Copies by TMA, the copy engine. `T.tma_copy` has no im2col with borders of our choice, and does not round to TF32."""

from collections.abc import Sequence

import tilelang.language as T
from tvm.ir import Op

from ..types import Buffer, Expr, Index
from .product import View

# Of the driver's CUtensorMapDataType, CUtensorMapSwizzle (by the bytes in a run) and CUtensorMapL2promotion.
_TYPES = {"float16": 6, "float32": 7, "bfloat16": 9, "tfloat32": 11}
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_PROMOTE_128_BYTES = 2
_EVICT_NORMAL = 0


def tensor_map(tensor: Buffer, view: View, runs: int, length: int, rounds: bool = False) -> Expr:
    """For boxes of `runs` runs of `length` elements. If `rounds`, float32 becomes the nearest TF32 on its way in."""
    itemsize, rank = T.dtype(tensor.dtype).bytes, len(view.sizes)
    dtype = "tfloat32" if rounds and itemsize == 4 else str(tensor.dtype)
    pitches = [T.cast(pitch, "int64") * itemsize for pitch in (1, *view.pitches)]
    whole = (_TYPES[dtype], rank, tensor.data, *view.sizes, *pitches)
    options = (0, _SWIZZLES[length * itemsize], _PROMOTE_128_BYTES, 0)
    if (window := view.window) is None:
        return T.create_tma_descriptor(*whole, length, runs, *[1] * (rank - 2), *[1] * rank, *options)
    walk = (1, *window.stride, 1, *window.lower, *window.upper)
    return _call("create_tma_im2col_descriptor", *whole, *walk, runs, length, *options)


def load(source: Expr, view: View, corner: Sequence[Index], target: Expr, barrier: Expr, to_both: bool) -> Expr:
    """`target` is a box's first element in shared memory. `to_both` sends it to the two blocks of a cluster."""
    name = "tma_load_im2col" if view.window else "tma_load_multicast" if to_both else "tma_load"
    receivers = [0b11] if to_both else []
    return _call(name, source, barrier, T.access_ptr(target, "w"), *receivers, *corner, _EVICT_NORMAL)


def store(source: Expr, target: Expr, corner: Sequence[Index]) -> Expr:
    """`source` is a box's first element in shared memory. What lies outside the tensor is left out."""
    return _call("tma_store", target, T.access_ptr(source, "r"), *corner, 0, _EVICT_NORMAL)


def _call(name: str, *arguments: Index) -> Expr:
    return T.call_intrin("handle", Op.get(f"tl.{name}"), *arguments)
