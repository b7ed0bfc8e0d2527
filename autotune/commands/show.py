"""`autotune show`: what the cache holds about each workload's search. It runs no kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..backends.request import Request
from ..core.architectures import card_called
from ..core.device import Device, choose, kind_of
from ..core.errors import ArgumentError, AutotuneError
from ..core.space import Config, config_key
from ..core.workload import Workload
from ..definition import registry
from ..definition.op import Op
from ..manifest.entries import Entry
from ..manifest.options import TuningOptions
from ..store.binaries import Binaries, Binary
from ..store.files import require_writable
from ..store.trials import NO_PROGRAM, UNTRACED, Trial, TrialLog, by_config
from ..store.validity import fits
from ..store.winners import Winner
from ..workers.builds import BuildFailure, Outcome, build_all
from ..workers.pool import WorkerPool
from .cache.binary_files import BinaryFile, binaries_in
from .cache.build import buildable
from .cache.inventory import WinnerKernels, device_of, workload_of
from .cache.selection import Selection
from .common import cache_folder, import_all, read_manifests
from .failures import Failure, repeating_drop_in_line, repeating_line
from .options import ShowOptions
from .report.finalists import binary_of, sizes_timed, why_not_fastest, with_resources
from .report.history import read_trials, without_twins
from .report.records import Record, gather


@dataclass
class Shown:
    """`status` is its winner's, as in `cache list`; or with no winner, `failed` or `untuned`."""

    op: str
    id: str
    device: str
    key: str | None
    status: str = "untuned"
    reason: str | None = None
    shipped: bool = False
    config: Config | None = None
    time_us: float | None = None
    torch_us: float | None = None
    default_us: float | None = None
    tuned_at: str | None = None
    check: str | None = None  # what is known of the winner's results
    trials: int = 0
    finalists: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # the sizes of its times; why the fastest finalist lost
    failures: list[Failure] = field(default_factory=list)
    outdated_failures: int = 0  # of programs that the template no longer gives
    source: str | None = None


def show(options: ShowOptions, pool: WorkerPool) -> list[Shown]:
    if options.tags and not options.manifests:
        raise ArgumentError("--tag needs a manifest, since the cache holds no tags")
    folder = cache_folder(options.cache_dir)
    import_all(options.imports)
    entries = read_manifests(options, choose("cpu"))[0] if options.manifests else None
    ops = {entry.op.name for entry in entries} if entries else options.ops
    sections = gather(folder, Selection.in_cache(folder, [*ops], options.device), entries, None, options.match)
    records = [(section.name, record) for section in sections for record in section.records]
    if not records:
        raise ArgumentError(
            f"{folder} holds no winner or trial of the selected workloads; run `autotune tune`, "
            "or name another folder with --cache-dir"
        )
    built: dict[Hashable, Outcome] = {}
    if options.source and (unbuilt := [each for _, record in records for each in _unbuilt(record)]):
        require_writable(folder)
        build_all(pool, unbuilt, folder, built, TuningOptions())
    by_key = {form.key: entry for entry in entries or () for form in (entry.workload, entry.workload.ranged())}
    binaries = Binaries(folder)
    found, stored_binaries = [], cache(partial(binaries_in, folder))
    for device, record in records:
        found.append(shown := Shown(record.op, record.id, device, record.key))
        _add_winner(shown, record, options.source, stored_binaries)
        if record.log:
            _add_trials(shown, record.log, record, _subject(record, device, by_key.get(record.key or "")), binaries)
        if options.source and shown.source is None and shown.config is not None:
            shown.reason = shown.reason or _why_no_source(record, built)
    return found


def _kernels(record: Record) -> WinnerKernels | None:
    kernels = record.stored and record.stored.kernels
    return buildable(kernels) if kernels else None


def _unbuilt(record: Record) -> Iterator[Request]:
    """The winner; and on a card the finalists whose resources were not recorded."""
    if (kernels := _kernels(record)) and record.stored and (winner := record.stored.winner):
        unknown = [each["config"] for each in winner.finalists if "launches" not in each]
        for config in [winner.config, *(unknown if kernels.device.kind == "cuda" else ())]:
            is_usable = fits(winner, config, kernels.op, kernels.workload, kernels.device)
            if is_usable and not binary_of(kernels, config):
                yield kernels.request(config)


def _why_no_source(record: Record, built: dict[Hashable, Outcome]) -> str:
    kernels = _kernels(record)
    if kernels is None and record.winner and record.winner.is_drop_in:  # any other has a reason of its own
        return "its source is not in the cache; run its script, which builds it"
    outcome = kernels and built.get(kernels.request(kernels.configs[0]).name)
    cause = outcome.message if isinstance(outcome, BuildFailure) else "it is for another processor"
    return f"its source is not in the cache, and cannot be built: {cause}"


def _add_winner(
    shown: Shown, record: Record, with_source: bool, stored_binaries: Callable[[], list[BinaryFile]]
) -> None:
    if record.stored is None or (winner := record.stored.winner) is None:
        return
    shown.status, shown.reason, shown.shipped = record.stored.status, record.stored.reason, record.stored.shipped
    shown.config, shown.tuned_at, shown.trials = winner.config, winner.tuned_at, winner.search.get("trials", 0)
    shown.time_us, shown.torch_us, shown.default_us = winner.time_us, winner.torch_us, winner.default_us
    shown.check, kernels = winner.check, _kernels(record)
    shown.finalists = with_resources(winner, kernels)
    shown.notes = list(filter(None, (sizes_timed(winner), why_not_fastest(winner, kernels))))
    if with_source and (binary := binary_of(kernels, winner.config) or _binary_that_won(winner, stored_binaries())):
        shown.source = binary.source


def _binary_that_won(winner: Winner, files: Sequence[BinaryFile]) -> Binary | None:
    """Without its op, or with an edited one, there is no key to look it up by."""
    wanted = {"op": winner.workload["op"], "program": winner.program, "arch": winner.device["arch"]}
    binaries = (file.binary for file in files if file.binary)
    return next((each for each in binaries if wanted.items() <= each.descriptor.items()), None)


Subject = tuple[Op, Workload, Device]


def _subject(record: Record, name: str, entry: Entry | None) -> Subject | None:
    """A log does not describe its workload or its device. A manifest, a winner or this machine may."""
    winner = record.stored and record.stored.winner
    device = device_of(winner) if winner else _local_device(name)
    if entry:
        return (entry.op, entry.workload, device) if device else None
    if winner and device and record.stored and record.stored.status != "unknown" and not winner.is_drop_in:
        with suppress(AutotuneError):
            return (op := registry.find(record.op)), workload_of(winner, op), device
    return None


def _local_device(name: str) -> Device | None:
    if kind_of(name) == "cuda":
        return card_called(name)
    threads = name.rpartition("-")[2].removesuffix("t")
    return choose("cpu", int(threads)) if threads.isdecimal() else None


def _add_trials(shown: Shown, log: Path, record: Record, subject: Subject | None, binaries: Binaries) -> None:
    winner = record.stored.winner if record.stored else None
    if subject:
        logged = TrialLog(binaries.cache_dir, shown.device, record.op, log.stem).read()
        trials = _of_todays_programs(logged, subject, binaries)
        failed = {config_key(each.config) for each in logged if each.status != "ok"}
        shown.outdated_failures = len(failed - by_config(trials).keys())
    else:
        trials = read_trials(log, None if shown.status == "stale" else winner)
    shown.trials = max(shown.trials, len(trials)) - (len(trials) - len(without_twins(trials)))

    def line(trial: Trial) -> str | None:
        if subject:
            return repeating_line(*subject, trial.config, bool(trial.given and trial.built_with))
        if winner:
            return repeating_drop_in_line(winner.search.get("call"), winner.origin, device_of(winner), trial.config)
        device = _local_device(shown.device) if record.call else None
        return repeating_drop_in_line(record.call, record.origin, device, trial.config) if device else None

    failed_trials = (trial for trial in trials if trial.status != "ok")
    shown.failures = [Failure(each.config, each.status, each.message, line(each)) for each in failed_trials]
    if shown.config is None and shown.failures and len(shown.failures) == len(trials):
        shown.status = "failed"


def _of_todays_programs(logged: Sequence[Trial], subject: Subject, binaries: Binaries) -> list[Trial]:
    """The last trial of each config. Only configs that have ever failed are traced, and none whose trace was fatal."""
    op, workload, device = subject
    last, failed = by_config(logged), {config_key(each.config) for each in logged if each.status != "ok"}

    def holds(trial: Trial) -> bool:
        key = config_key(trial.config)
        if key not in failed or last[key].program in (None, UNTRACED):
            return trial is last[key]
        try:
            if not op.accepts(trial.config, workload, device, was_tuned=True):
                return False
            return binaries.programs.of(Request.of(op, workload, trial.config, device)).program == trial.program
        except Exception:  # from the template or the op's callbacks
            return trial.program == NO_PROGRAM

    return list(by_config(filter(holds, logged)).values())
