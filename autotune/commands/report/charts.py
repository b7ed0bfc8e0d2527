"""The charts are Vega-Lite specifications. vl-convert gives the script that draws them, or draws them itself."""

from __future__ import annotations

from importlib import resources
from types import ModuleType
from typing import Any

import yaml

from ...core.errors import ArgumentError, UnsupportedError
from ...core.text import printable
from ..bench.document import Document

IMAGE_SUFFIXES = (".svg", ".png")


def plotting_library() -> ModuleType:
    try:
        import vl_convert
    except ImportError:
        raise UnsupportedError(
            "charts need vl-convert, which is in the `report` extra: pip install vl-convert-python"
        ) from None
    return vl_convert


def page_file(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


def specifications() -> dict[str, Any]:
    return yaml.safe_load(page_file("charts.yaml"))


def speedup_image(document: Document, suffix: str) -> bytes:
    """The report's speed-up chart as a file of its own, with the device and the versions."""
    library, charts = plotting_library(), specifications()
    rows = [
        {"op": printable(row.op), "id": printable(row.id), "baseline": name, "speedup": peer_us / row.time_us}
        for row in document.results
        for name, peer_us in (("eager PyTorch", row.torch_us), ("torch.compile", row.compile_us))
        if peer_us and row.time_us
    ]
    if not rows:
        raise ArgumentError("the benchmark timed no baseline, so there is no speed-up to draw")
    chart = charts["speedups"] | {
        "config": charts["config"] | {"font": "Helvetica, Arial, Liberation Sans, sans-serif"},
        "datasets": {"rows": rows},
        "background": "white",  # it must read on a dark page too
        "padding": 16,
        "title": {"text": printable(f"Speed-ups on {document.hardware}"), "subtitle": printable(document.software)},
    }
    colour = chart["spec"]["layer"][0]["encoding"]["color"]
    timed = list(dict.fromkeys(row["baseline"] for row in rows))
    colour["legend"] = {"title": None, "values": timed, "labelExpr": "'over ' + datum.label", "offset": 14}
    return library.vegalite_to_svg(chart).encode() if suffix == ".svg" else library.vegalite_to_png(chart, scale=2)
