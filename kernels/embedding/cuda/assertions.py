"""Bad indices and offsets stop a CUDA kernel with a device-side assertion, as they do in PyTorch."""

import tilelang.language as T

from ...pieces.types import Expr
from .. import quantizer

# T.device_assert is left out of a kernel that is built where there is no card. The quantizer's C comes along, so
# that a kernel has one source to import.
SOURCE = f"""{quantizer.SOURCE}
#ifndef EMBEDDING_ASSERTIONS
#define EMBEDDING_ASSERTIONS
#undef NDEBUG
#include <assert.h>
static __device__ __forceinline__ void embedding_bad_index() {{ assert(!"an embedding index is out of range"); }}
static __device__ __forceinline__ void embedding_bad_offsets() {{
  assert(!"offsets must start at 0, never decrease, and not exceed the length of input");
}}
#endif
"""


@T.macro
def require(condition: Expr, fault: str) -> None:
    """`fault` is "bad_index" or "bad_offsets"."""
    if T.Not(condition):
        T.call_extern("void", f"embedding_{fault}")
