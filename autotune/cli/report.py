"""`autotune report`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import ArgumentError
from .cache import Devices, Imports
from .common import CacheDir, Match, Ops, SkipUnknown, Tags, parsed


def report(
    manifests: Annotated[
        list[Path] | None,
        typer.Argument(help="Only their workloads. By default the whole cache.", show_default=False, callback=parsed),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("report.html"),
    results: Annotated[
        Path | None, typer.Option("--bench", help="The JSON of `autotune bench`, for torch.compile and the ceilings.")
    ] = None,
    ops: Ops = None,
    tags: Tags = None,
    match: Match = None,
    device: Devices = None,
    imports: Imports = None,
    cache_dir: CacheDir = None,
    skip_unknown: SkipUnknown = False,
) -> None:
    """Write one HTML file that shows the winners, and how they were found. It needs no card."""
    from ..commands.bench.document import read_document
    from ..commands.bench.files import check_output, write_text
    from ..commands.cache.selection import Selection
    from ..commands.report.assembly import render
    from ..commands.report.charts import plotting_library
    from ..commands.report.records import gather
    from ..manifest.imports import import_ops
    from ..runtime import settings
    from ..store.winners import Winners
    from ..tuning.api import Order, prepare

    plotting_library()
    check_output(output, (".html", ".htm"), manifests or ())
    if tags and not manifests:
        raise ArgumentError("--tag needs a manifest, since the cache holds no tags")
    bench = read_document(results) if results else None
    folder = settings.current().cache_dir if cache_dir is None else settings.as_folder(cache_dir)
    with redirect_stdout(sys.stderr):  # an imported file may print
        for name in imports or ():
            import_ops(name, Path())
        entries = None
        if manifests:  # rows give the same workloads on every device
            entries = prepare(Order(manifests, ops or (), tags or (), match, skip_unknown), "cpu", None, folder)[0]
        selection = Selection.checked(
            () if manifests else ops or (), device, [*Winners(folder).folders, folder / "trials"]
        )
        sections = gather(folder, selection, entries, bench, match)
        if not sections:
            raise ArgumentError(
                f"{folder} holds no winner or trial of the selected workloads; run `autotune tune`, "
                "or name another folder with --cache-dir"
            )
        write_text(output, render(sections, folder))
    print(f"wrote {output}: {sum(len(section.records) for section in sections)} workload(s)")
