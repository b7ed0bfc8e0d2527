"""The CPU back end: TileLang's C target, built with the host's compiler and called through ctypes."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import headers
from .compilers import host_compiler, run

if TYPE_CHECKING:
    from ..core.device import Device
    from .lowering import Lowered
    from .request import Descriptor

# The last two let loops with sqrt or a select vectorise. Unlike -ffast-math, they change no result.
FLAGS: tuple[str, ...] = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math")
# TileLang's vector types on CPU lack casts and math functions; the C++ compiler vectorises plain loops.
PASS_CONFIGS: dict[str, Any] = {"tl.cpu_parallel": True, "tirx.disable_vectorize": True}
TAKES_POINTERS = True

# Large local buffers are requested from TVM's runtime, which a plain library does not have.
_WORKSPACE = """#include <stdint.h>
#include <stdlib.h>
static inline void* TVMBackendAllocWorkspace(int, int, uint64_t bytes, int, int) {
  return aligned_alloc(64, (bytes + 63) / 64 * 64);
}
static inline int TVMBackendFreeWorkspace(int, int, void* memory) { free(memory); return 0; }
"""

# A grid of one task would still wake every thread, and wait for them.
_LONE_TASK = re.compile(r"#pragma omp parallel for\s+(?=for \(\w+ \w+ = (\(\w+\))?0; \w+ < (\(\w+\))?1;)")


def require_compiler() -> str:
    return host_compiler()


def context(device: Device) -> Any:
    from tilelang.backend.module import create_backend_context

    return create_backend_context("c", None, "cython")


def compile(kernels: Sequence[Lowered], library: Path) -> tuple[list[str], list[str]]:
    from tilelang.engine.lower import device_codegen_without_compile
    from tilelang.env import TILELANG_TEMPLATE_PATH

    first = kernels[0]
    with first.passes():
        sources = [
            device_codegen_without_compile(each.device_module, first.context).inspect_source() for each in kernels
        ]
    sources = [_LONE_TASK.sub("", each) for each in sources]
    source, rule, code = (library.with_suffix(suffix) for suffix in (".cpp", ".d", ".o"))
    source.write_text("\n".join([_WORKSPACE, *sources]), encoding="utf-8")
    options = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", f"-I{TILELANG_TEMPLATE_PATH}", *FLAGS, *first.flags]
    # Linked in a step of its own: a template's -ffast-math would make the library flush denormals process-wide.
    run([host_compiler(), *options, "-MD", "-MF", str(rule), "-c", str(source), "-o", str(code)])
    linking = [flag for flag in first.flags if flag.startswith(("-l", "-L", "-Wl,"))]
    linked = run(
        [host_compiler(), "-shared", "-fopenmp", "-Wl,--no-undefined,--trace", str(code), *linking, "-o", str(library)]
    )
    archives = [path for path in linked.splitlines() if linking and path.endswith(".a")]  # their code is copied in
    return sources, [*headers.listed_in(rule), *archives]


def load(library: Path, descriptor: Descriptor) -> Callable[..., Any]:
    function = ctypes.CDLL(str(library))[descriptor["symbol"]]
    function.argtypes = [_C_TYPES.get(dtype) or getattr(ctypes, f"c_{dtype}") for _, dtype in descriptor["call"]]
    return function


_C_TYPES: dict[str, Any] = {"handle": ctypes.c_void_p, "float32": ctypes.c_float, "float64": ctypes.c_double}
