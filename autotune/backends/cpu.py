"""The CPU back end: TileLang's C target, built with the host's compiler and called through ctypes."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import BuildError
from ..definition.template import BUILT_IN
from . import headers
from .compilers import host_compiler, run

if TYPE_CHECKING:
    from ..core.device import Device
    from .lowering import Lowered
    from .program import Descriptor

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

# The native call path passes any kernel's arguments as an array of these, which are laid out as tvm-ffi's.
_CELL = """struct AutotuneCell {
  int64_t type;
  union { void* pointer; int64_t integer; double real; };
  template <class T> operator T*() const { return (T*)pointer; }
};
"""

# Every kernel includes TileLang's half.hpp, on which g++ spends over a second: ten times as long as on a small kernel.
# This leaves it out, for kernels that do not name its type.
_WITHOUT_HALF = """#define HALF_HALF_HPP
namespace half_float { class half; }
"""
_HALF = re.compile(r"^(?:(?!//).)*\bhalf\d*\b", re.MULTILINE)  # outside comments

# A grid of one task would still wake every thread, and wait for them.
_LONE_TASK = re.compile(r"#pragma omp parallel for\s+(?=for \(\w+ \w+ = (\(\w+\))?0; \w+ < (\(\w+\))?1;)")


def require_compiler() -> str:
    return host_compiler()


def context(device: Device) -> Any:
    from tilelang.backend.module import create_backend_context

    return create_backend_context("c", None, "cython")


def compile(kernels: Sequence[Lowered], library: Path) -> tuple[list[str], list[str]]:
    from tilelang.engine.lower import device_codegen_without_compile

    first = kernels[0]
    with first.passes():
        sources = [
            device_codegen_without_compile(each.device_module, first.context).inspect_source() for each in kernels
        ]
    sources = [_LONE_TASK.sub("", each) for each in sources]
    rule, code = _compile_to_object(first, "\n".join([_WORKSPACE, *sources, _CELL, *map(_entry, kernels)]), library)
    # Linked in a step of its own: a template's -ffast-math would make the library flush denormals process-wide.
    linking = [flag for flag in first.flags if flag.startswith(("-l", "-L", "-Wl,"))]
    linked = run(
        [host_compiler(), "-shared", "-fopenmp", "-Wl,--no-undefined,--trace", str(code), *linking, "-o", str(library)]
    )
    archives = [path for path in linked.splitlines() if linking and path.endswith(".a")]  # their code is copied in
    return sources, [*headers.listed_in(rule), *archives]


def _entry(kernel: Lowered) -> str:
    symbol, dtypes = kernel.descriptor["symbol"], [dtype for _, dtype in kernel.descriptor["call"]]
    fields = ("" if dtype == "handle" else ".real" if "float" in dtype else ".integer" for dtype in dtypes)
    arguments = ", ".join(f"cells[{index}]{field}" for index, field in enumerate(fields))
    return f'extern "C" void {symbol}_cells(const AutotuneCell* cells) {{ {symbol}({arguments}); }}'


def _compile_to_object(kernel: Lowered, text: str, library: Path) -> tuple[Path, Path]:
    """The list of the files that were read, and the object file. Both lie beside the library."""
    from tilelang.env import TILELANG_TEMPLATE_PATH

    source, rule, code = (library.with_suffix(suffix) for suffix in (".cpp", ".d", ".o"))
    options = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", f"-I{TILELANG_TEMPLATE_PATH}", *FLAGS, *kernel.flags]

    def compile_after(preamble: str) -> tuple[Path, Path]:
        source.write_text(preamble + text, encoding="utf-8")
        run([host_compiler(), *options, "-MD", "-MF", str(rule), "-c", str(source), "-o", str(code)])
        return rule, code

    # A user's directives, or a header that a flag brings in, could test for one of its macros and silently differ.
    is_plain = kernel.program.unshared == [BUILT_IN] or not (kernel.program.unshared or kernel.flags)
    if is_plain and not _HALF.search(text):
        try:
            return compile_after(_WITHOUT_HALF)
        except BuildError as error:  # it may call a function from the headers that half.hpp includes
            if ": error: " not in str(error):
                raise
    return compile_after("")


def load(library: Path, descriptor: Descriptor) -> Callable[..., Any]:
    loaded = ctypes.CDLL(str(library))
    function: Any = loaded[descriptor["symbol"]]
    function.entry = loaded[descriptor["symbol"] + "_cells"]
    function.argtypes = [_C_TYPES.get(dtype) or getattr(ctypes, f"c_{dtype}") for _, dtype in descriptor["call"]]
    return function


def address_of(function: Any) -> int | None:
    return ctypes.cast(getattr(function, "entry", 0), ctypes.c_void_p).value


_C_TYPES: dict[str, Any] = {"handle": ctypes.c_void_p, "float32": ctypes.c_float, "float64": ctypes.c_double}
