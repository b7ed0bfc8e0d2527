"""Where a recording keeps its calls' tensors, if it was asked to. Nothing here imports PyTorch."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

_LINK = "tensors"


def ask_for_tensors(recording: Path, manifest: Path) -> None:
    """Each recording has a folder of its own, so an earlier manifest's files stay as they are."""
    own = manifest.with_name(f"{manifest.stem}.tensors") / recording.name.rpartition("-")[2]
    (recording / _LINK).symlink_to(own)


def tensors_folder(recording: str | Path) -> Path | None:
    with suppress(OSError):
        return Path(os.readlink(os.path.join(recording, _LINK)))
    return None


def as_named(file: Path) -> str:
    """From its manifest's folder."""
    return "/".join(file.parts[-3:])


def keep_only(recording: Path, rows: Iterable[dict[str, Any]]) -> list[Path]:
    """Deletes the recording's files that no row names: other ranks have the workload too, or one was killed."""
    if (folder := tensors_folder(recording)) is None or not folder.is_dir():
        return []
    named = [row.get("tensors") for row in rows]
    for file in folder.iterdir():
        if as_named(file) not in named:
            file.unlink(missing_ok=True)
    files = list(folder.iterdir())
    with suppress(OSError):  # unless they are empty
        folder.rmdir()
        folder.parent.rmdir()
    return files
