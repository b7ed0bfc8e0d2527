"""The flags and exit statuses that commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

Ops = Annotated[list[str] | None, typer.Option("--op", help="Only this op; may be repeated.")]
CacheDir = Annotated[Path | None, typer.Option(help="The cache folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document, and no table.")]
Jobs = Annotated[int | None, typer.Option(help="Parallel builds. By default about one per core.")]


def was_interrupted(work: Callable[[], None]) -> bool:
    try:
        work()
    except KeyboardInterrupt:
        return True
    return False
