"""`autotune report`."""

from __future__ import annotations

from ...core.device import choose
from ...core.errors import ArgumentError
from ..bench.document import read_document
from ..bench.files import check_output, write_text
from ..cache.selection import Selection
from ..common import cache_folder, import_all, read_manifests
from ..options import ReportOptions
from .assembly import render
from .charts import plotting_library
from .records import gather


def write_report(options: ReportOptions) -> int:
    """Gives the number of workloads in it."""
    plotting_library()
    check_output(options.output, (".html", ".htm"), options.manifests)
    if options.tags and not options.manifests:
        raise ArgumentError("--tag needs a manifest, since the cache holds no tags")
    bench = read_document(options.bench) if options.bench else None
    folder = cache_folder(options.cache_dir)
    import_all(options.imports)
    # Rows give the same workloads on every device.
    entries = read_manifests(options, choose("cpu"))[0] if options.manifests else None
    selection = Selection.in_cache(folder, () if options.manifests else options.ops, options.device)
    sections = gather(folder, selection, entries, bench, options.match)
    if not sections:
        raise ArgumentError(
            f"{folder} holds no winner or trial of the selected workloads; run `autotune tune`, "
            "name another folder with --cache-dir, or see the shipped winners with --device cuda"
        )
    write_text(options.output, render(sections))
    return sum(len(section.records) for section in sections)
