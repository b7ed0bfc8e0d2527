"""Options for the compilers that depend on a config or a workload, and so travel on the `prim_func`."""

import platform

from ...pieces.types import PrimFunc


def with_flags(function: PrimFunc, vector_bytes: int) -> PrimFunc:
    """As in eager PyTorch, a product is rounded before it is added, and integers wrap."""
    width = [f"-mprefer-vector-width={8 * vector_bytes}"] * (platform.machine() == "x86_64")
    return function.with_attr("tilelang_compile_flags", ["-ffp-contract=off", "-fwrapv", *width])


def on_one_thread(function: PrimFunc) -> PrimFunc:
    """With 64-bit indices TileLang cannot prove the tasks independent, and would warn of that."""
    return function.with_attr("tilelang_pass_configs", {"tl.cpu_parallel": False})
