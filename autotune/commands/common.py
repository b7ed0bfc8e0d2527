"""What several commands do with their options."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.device import Device
from ..core.errors import ManifestError
from ..manifest.entries import Entry
from ..manifest.imports import import_ops
from ..manifest.loading import load_all
from ..manifest.options import TuningOptions
from ..runtime import settings
from .options import ManifestOptions


def cache_folder(named: Path | None) -> Path:
    return settings.current().cache_dir if named is None else settings.as_folder(named)


def import_all(names: Sequence[str]) -> None:
    for name in names:
        import_ops(name, Path())


def read_manifests(
    options: ManifestOptions, device: Device, overrides: dict[str, Any] | None = None
) -> tuple[list[Entry], TuningOptions]:
    """`overrides` has the keys of `tuning` that the command uses, with None for those that the user did not give."""
    flags, loaded = overrides or {}, load_all(options.manifests, device, options.ops, options.skip_unknown)
    if conflicts := [message for key, message in loaded.conflicts.items() if key in flags and flags[key] is None]:
        raise ManifestError("\n".join(conflicts))

    def overruled(entry: Entry) -> Entry:
        kept = {key: value for key, value in entry.tuning.items() if flags.get(key) is None}
        return entry if kept == entry.tuning else replace(entry, tuning=kept)

    chosen = loaded.select(options.ops, options.tags, options.match)
    return list(map(overruled, chosen)), TuningOptions.merged(loaded.tuning, flags)


def require_tensors(entries: Sequence[Entry], device: Device) -> None:
    """Reads the files that the rows name, so that all that are missing or wrong are reported before any work."""
    mistakes = []
    for tensors in (entry.tensors for entry in entries if entry.tensors and device.kind in entry.devices):
        try:
            _ = tensors.digest
        except ManifestError as error:
            mistakes.append(str(error))
    if mistakes:
        raise ManifestError("\n".join(mistakes))


def was_interrupted(work: Callable[[], None]) -> bool:
    """So that a command can still report what it has finished."""
    try:
        work()
    except KeyboardInterrupt:
        return True
    return False
