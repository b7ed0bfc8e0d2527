"""The flags and exit statuses that commands share."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from ..manifest.sources import read_ahead
from ..workers.pool import Nurseries

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def parsed(manifests: list[Path] | None) -> list[Path] | None:
    """Now, so that a file over a limit is refused before PyTorch loads and workers start."""
    if manifests:
        read_ahead([Path(each) for each in manifests])
    return manifests


def _as_text(word: str) -> str:
    """In an ASCII locale, Python leaves an argument's other bytes undecoded."""
    return word.encode(errors="surrogateescape").decode(errors="replace")


Ops = Annotated[list[str] | None, typer.Option("--op", help="Only this op; may be repeated.")]
CacheDir = Annotated[Path | None, typer.Option(help="The cache folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document, and no table.")]
Jobs = Annotated[int | None, typer.Option(help="Parallel builds. By default about one per core.")]
Manifests = Annotated[
    list[Path], typer.Argument(help="Files of workloads, or folders of them.", show_default=False, callback=parsed)
]
SkipUnknown = Annotated[bool, typer.Option("--skip-unknown", help="Leave out the ops that do not exist here.")]
Tags = Annotated[
    list[str] | None,
    typer.Option("--tag", parser=_as_text, metavar="TAG", help="Only rows with this tag; may be repeated."),
]
Match = Annotated[
    str | None, typer.Option("-k", parser=_as_text, metavar="TEXT", help="Only workloads whose id contains this text.")
]
DeviceName = Annotated[
    str | None, typer.Option("--device", help="cpu, cuda or cuda:N. By default CUDA where there is a card.")
]
Threads = Annotated[int | None, typer.Option(help="CPU threads that kernels use. By default as many as PyTorch.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List the workloads, and build and run nothing.")]


@contextmanager
def workers(device: str | None, unneeded: bool) -> Iterator[Nurseries]:
    """Stdout is kept for the results: an imported file may print."""
    with Nurseries() as nurseries, redirect_stdout(sys.stderr):
        if not unneeded and len(os.sched_getaffinity(0)) > 2:  # with cores to spare, they load while we do
            nurseries.for_building()
            nurseries.for_running("cuda" if device != "cpu" and os.path.exists("/dev/nvidiactl") else "cpu")
        thresholds = gc.get_threshold()
        gc.set_threshold(100_000)  # imports and manifests make many objects and little garbage
        try:
            yield nurseries
        finally:
            gc.set_threshold(*thresholds)


def was_interrupted(work: Callable[[], None]) -> bool:
    try:
        work()
    except KeyboardInterrupt:
        return True
    return False
