"""What TileLang's decorators say about a kernel, read without importing TileLang."""

from __future__ import annotations

import re
from typing import Any

from ..core.errors import DefinitionError

TILELANG_DEFAULT = 1e-2  # of rtol, atol and max_mismatched_ratio alike
_KINDS = {"cuda": "cuda", "cutedsl": "cuda", "c": "cpu", "llvm": "cpu"}


def unwrap(kernel: Any) -> Any:
    """The Python function inside TileLang's decorators."""
    kernel = getattr(kernel, "jit_impl", kernel)
    for attribute in ("func", "orig_func"):
        if type(kernel).__module__.startswith(("tilelang", "tvm")):
            kernel = getattr(kernel, attribute, kernel)
    return kernel


def check_options(kernel: Any) -> dict[str, Any]:
    """The arguments of `@tilelang.autotune` that say how to check the kernel, where its author gave them."""
    if not hasattr(kernel, "jit_impl"):
        return {}
    callbacks = {name: getattr(kernel, name) for name in ("ref_prog", "supply_prog", "manual_check_prog")}
    numbers = {name: getattr(kernel, name) for name in ("rtol", "atol", "max_mismatched_ratio")}
    return {
        **{name: value for name, value in callbacks.items() if value is not None},
        **{name: value for name, value in numbers.items() if value != TILELANG_DEFAULT},
    }


def target_of(kernel: Any) -> tuple[str | None, int | None]:
    """The kind of device and the compute capability that a jit kernel's `target` asks for, if it does."""
    jit = getattr(kernel, "jit_impl", kernel)
    target = getattr(jit, "target", None) if type(jit).__module__.startswith("tilelang") else None
    if target is None or str(target) == "auto":
        return None, None
    described = re.search(r"""kind["']:\s*["'](\w+)""", str(target))
    name = described[1] if described else str(target).split()[0]
    if name not in _KINDS:
        raise DefinitionError(f"the kernel's target is {name!r}, but autotune builds for NVIDIA cards and CPUs")
    return _KINDS[name], capability(str(target))


def capability(arch: str) -> int | None:
    found = re.search(r"\bsm_(\d+)", arch)
    return int(found[1]) if found else None
