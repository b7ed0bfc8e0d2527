"""Constants and arithmetic that every family's configs need. It does not import TileLang."""

from .types import Index

FLOATS = ("float16", "bfloat16", "float32")
"""The floats that kernels take."""
TF32_TOLERANCE = (4e-3, 0, 4e-3)
"""That of float16, which keeps as many bits."""
WARP = 32


def ceil_div(size: Index, part: Index) -> Index:
    """Of numbers, or of a kernel's expressions."""
    return (size + (part - 1)) // part
