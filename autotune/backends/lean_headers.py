"""Keeps from nvcc the parts of TileLang's headers that a kernel does not use. Reading them is most of its work.

Only declarations are left out. So a kernel gets the same machine code, or else it fails to build and is given them all.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cache
from pathlib import Path

# Include guards. CUTLASS brings in libstdc++'s streams and containers for the host's sake.
_NEVER_NEEDED = ("_GLIBCXX_IOSTREAM", "_GLIBCXX_IOMANIP", "_GLIBCXX_BITS_SPECFUN_H")
FOR_STUBS = ("-D_GLIBCXX_BITS_SPECFUN_H",)
"""A launch stub includes math.h, and g++ would spend half of its time on Bessel functions and their like."""
_ONLY_FOR_LIBCUDACXX = (
    *(f"_GLIBCXX_{name}" for name in ("FUNCTIONAL", "ALGORITHM", "STDEXCEPT", "MUTEX", "VECTOR", "MEMORY")),
    *("_STREAM_ITERATOR_H", "_STREAMBUF_ITERATOR_H", "_CUDA_STD_VERSION"),
)
# Without libcu++'s version TileLang would define these functions of 16-bit floats in another way. The rest use it.
_NEEDS_LIBCUDACXX = re.compile(r"\bh(asin|acos|atan|log1p|hypot|ldexp)|cuda::|Cum|Scan|atomic\.h|cooperative_groups")

_WGMMA = "tl_templates/cuda/instruction/wgmma.h"
_INSTRUCTIONS = ("cute/arch/mma_sm90_gmma.hpp", "cute/arch/mma_sm90_gmma_ext.hpp")
_WIDTH_IN_USE = re.compile(r"wgmma_[rs]s<(?:[^,>]+,){3} *64, *(\d+),")
_OF_ONE_WIDTH = re.compile(r"(^// GMMA 64x(\d+)x.*\n(?:(?!};).*\n)*};|OP\((\d+)\))", re.MULTILINE)


def flags_for(source: str, folder: Path) -> tuple[list[str], dict[str, str]]:
    """Also gives the header that each file which it has written to `folder` stands in for."""
    from tilelang.env import CUTLASS_INCLUDE_DIR, TILELANG_TEMPLATE_PATH

    guards = _NEVER_NEEDED if _NEEDS_LIBCUDACXX.search(source) else _NEVER_NEEDED + _ONLY_FOR_LIBCUDACXX
    flags = [f"-D{guard}" for guard in guards]
    if not re.search(r"/(wgmma|intrin)\.h>", source) or "wgmma_sp" in source:
        return flags, {}
    # Hopper's matrix instructions come in 32 widths, which take 77,000 lines.
    originals = {name: Path(CUTLASS_INCLUDE_DIR, name) for name in _INSTRUCTIONS}
    originals[_WGMMA] = Path(TILELANG_TEMPLATE_PATH, _WGMMA)
    for name, original in originals.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(_with_widths(original, set(_WIDTH_IN_USE.findall(source))), encoding="utf-8")
    stand_ins = {str(folder / name): str(original) for name, original in originals.items()}
    return [*flags, f"-Xcompiler=-I{folder}"], stand_ins  # nvcc's own -I would come after TileLang's


def _with_widths(header: Path, widths: Collection[str]) -> str:
    """Each line keeps its file and its number, for profilers."""
    pieces = _pieces(header, header.stat().st_mtime_ns)
    kept = (text if width is None or width in widths else "\n" * text.count("\n") for text, width in pieces)
    return f'#line 1 "{header}"\n{"".join(kept)}'


@cache
def _pieces(header: Path, changed: int) -> list[tuple[str, str | None]]:
    text = header.read_text(encoding="utf-8").replace('#include "../', f'#include "{header.parent}/../')
    pieces: list[tuple[str, str | None]] = []
    end = 0
    for match in _OF_ONE_WIDTH.finditer(text):
        pieces += [(text[end : match.start()], None), (match[1], match[2] or match[3])]
        end = match.end()
    return [*pieces, (text[end:], None)]
