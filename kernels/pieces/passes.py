"""TileLang's options for the built-in kernels, by device kind."""

from .types import PrimFunc

# The kernels guard their own bounds and place their own barriers.
_UNGUARDED = {
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_buffer_init_check": True,
    "arith.z3_rlimit": 1,  # the solver otherwise takes most of a build, to prove nothing that they need
}
_CUDA_PASSES = {
    **_UNGUARDED,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_shared_memory_reuse": True,
    "tl.disable_warp_specialized": True,
    "tl.disable_loop_unswitching": True,
}
PASS_CONFIGS = {"cuda": _CUDA_PASSES, "cpu": _UNGUARDED}

# A grid of one task then needs no proof that it may have threads. One of unknown size would stay serial.
_FIXED_GRID = {"tl.cpu_parallel_min_trip": 2}
FIXED_GRID_PASS_CONFIGS = PASS_CONFIGS | {"cpu": _UNGUARDED | _FIXED_GRID}


def with_fixed_grid(function: PrimFunc, is_fixed: bool) -> PrimFunc:
    """The same for a CPU template whose grid is fixed for some workloads only."""
    return function.with_attr("tilelang_pass_configs", _FIXED_GRID) if is_fixed else function
