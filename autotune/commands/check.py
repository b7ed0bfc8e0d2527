"""`autotune check`: builds every valid config, and checks it if its device is here. Nothing is timed."""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

from ..backends import BACKENDS
from ..backends.resources import peaks
from ..core.architectures import capability_of, cards_here, typical_card
from ..core.device import Device, choose
from ..core.errors import ArgumentError, ManifestError
from ..core.space import Config, config_key
from ..core.text import printable
from ..manifest.entries import Entry
from ..manifest.imports import switches_for
from ..manifest.options import TuningOptions
from ..store.binaries import Binary
from ..store.files import require_writable
from ..store.validity import ranked
from ..store.winners import Winners
from ..tuning.progress import Progress
from ..tuning.results import Result
from ..tuning.run import reason_to_skip
from ..workers.builds import BATCH, Outcome, build_all
from ..workers.events import Lost, Tried
from ..workers.jobs.check import check as check_job
from ..workers.pool import WorkerPool
from ..workers.sending import SentTask
from ..workers.task import Candidate, Task
from .common import cache_folder, read_manifests, require_tensors, was_interrupted
from .failures import Failure, repeating_line
from .options import CheckOptions

MOST_CONFIGS, MOST_COMBINATIONS = 20_000, 2_000_000
"""Of one workload: the valid ones, and those that `valid` would have to be asked about."""
_CHECKED_TOGETHER = 16  # they share the making of large cases, and are checked again if one ends their worker


@dataclass
class Checked:
    """`status` is `passed`, `built` (not all could be run here), `failed`, `skipped` or `planned`."""

    op: str
    id: str
    device: str
    arch: str
    status: str = "planned"
    reason: str | None = None
    configs: list[dict[str, Any]] = field(default_factory=list)  # each with its own `status`, and its resources
    failures: list[Failure] = field(default_factory=list)


@dataclass(frozen=True)
class CheckOutcome:
    results: list[Checked]
    interrupted: bool = False


def check(options: CheckOptions, pool: WorkerPool) -> CheckOutcome:
    if not (options.manifests or options.calls):
        raise ArgumentError("name a manifest, or a call of a tuned function, as in --call 'gemm.py:matmul(64, 64)'")
    folder, devices = cache_folder(options.cache_dir), _devices(options)
    entries, tuning = list[Entry](), TuningOptions.merged(options.overrides)
    if options.manifests:
        entries, tuning = read_manifests(options, next(iter(devices)), options.overrides)
    spaces = [_Space(entry, device, devices[device], folder, tuning) for device in devices for entry in entries]
    for device, text in product(devices, options.calls):
        from ..dropin.named import entry_for  # it imports TileLang

        entry, declared = entry_for(text, device, devices[device])
        spaces.append(_Space(entry, device, declared is not None, folder, tuning, declared))
    results, to_do = [each.result for each in spaces], [each for each in spaces if each.result.status == "planned"]
    if all(each.status == "skipped" for each in results):
        hint = "" if options.archs else "; to build CUDA kernels with no card, pass --arch, as in --arch sm_90a"
        raise ArgumentError(f"there is nothing to check: {printable(results[0].reason or '')}{hint}")
    if options.dry_run or not to_do:
        return CheckOutcome(results)
    BACKENDS[to_do[0].device.kind].require_compiler()
    require_writable(folder)

    def work() -> None:
        progress = Progress(len(to_do), 1, math.inf, enabled=True)
        for group in _groups(to_do, 4 * BATCH * (tuning.jobs or len(os.sched_getaffinity(0)))):
            built: dict[Hashable, Outcome] = {}
            requests = (each.task.request(config) for each in group for config in each.configs)
            seconds = max(each.options.build_timeout for each in group)
            build_all(pool, requests, folder, built, tuning.model_copy(update={"build_timeout": seconds}))
            for space in group:
                space.finish(built, pool)
                progress.finish(Result(space.result.op, space.result.id, space.result.status, reason=space.summary))

    interrupted = was_interrupted(work)
    for result in results:
        if result.status == "planned":
            result.status, result.reason = "skipped", "interrupted"
    return CheckOutcome(results, interrupted)


def _devices(options: CheckOptions) -> dict[Device, bool]:
    """Each with whether it is here."""
    if not options.archs:
        return {choose(options.device, options.threads): True}
    if options.device is not None:
        raise ArgumentError("give --arch or --device, not both: --arch uses a card of this machine if there is one")
    here = {capability_of(card.arch): card for card in reversed(cards_here())}
    return {here.get(capability_of(arch)) or typical_card(arch): capability_of(arch) in here for arch in options.archs}


def _groups(spaces: Sequence[_Space], size: int) -> Iterator[list[_Space]]:
    """Small spaces are built together, so that every builder has work."""
    group: list[_Space] = []
    for space in spaces:
        group.append(space)
        if space is spaces[-1] or sum(len(each.configs) for each in group) >= size:
            yield group
            group = []


class _Space:
    """The configs of one workload on one device."""

    def __init__(
        self, entry: Entry, device: Device, is_here: bool, cache_dir: Path, options: TuningOptions, declared: Any = None
    ) -> None:
        """A drop-in's configs can run on its entry's tensors only if they have the `declared` parameters."""
        self.entry, self.device, self.is_here, self._declared = entry, device, is_here, declared
        self.options = options.model_copy(update=entry.tuning)
        self.result = result = Checked(entry.op.name, entry.id, device.name, device.arch)
        self.configs: list[Config] = []
        try:
            if reason := reason_to_skip(entry, device):
                result.status, result.reason = "skipped", reason
                return
            self.task = Task.of(entry.op, entry.workload, device, cache_dir, entry.inputs, self.options.timeout)
            if is_here and entry.tensors:
                require_tensors([entry], device)
                stored = ranked(Winners(cache_dir), entry.op, entry.workload, device)
                self.task = self.task.on(entry.tensors, next(iter(stored), None))
            self.configs = self._valid_configs()
        except (ManifestError, _TooLargeError):  # bad input
            raise
        except Exception as error:  # from the op's own callbacks
            result.status, result.reason = "failed", f"{type(error).__name__}: {error}"
            return
        if not self.configs:
            result.status, result.reason = "failed", "no config of its space is valid for this workload"
        result.configs = [
            {"config": each, "status": "planned", "check": None, **peaks([]), "launches": []} for each in self.configs
        ]

    def _valid_configs(self) -> list[Config]:
        op, workload, overrides = self.entry.op, self.entry.workload, self.entry.overrides
        space = op.space(workload, self.device, overrides)
        configs = list(islice(space, MOST_CONFIGS + 1)) if space.combinations <= MOST_COMBINATIONS else None
        if configs is None or len(configs) > MOST_CONFIGS:
            raise _TooLargeError(
                f"{op.name} {printable(self.entry.id)} has {space.combinations:,} combinations of knobs. check takes "
                f"{MOST_COMBINATIONS:,}, of which {MOST_CONFIGS:,} may be valid; narrow its `space` in the manifest"
            )
        defaults = () if overrides else op.default_configs(workload, self.device)  # they may lie outside the space
        return list({config_key(config): config for config in (*configs, *defaults)}.values())

    @property
    def summary(self) -> str:
        return self.result.reason or f"{len(self.configs)} config(s)"

    def finish(self, built: dict[Hashable, Outcome], pool: WorkerPool) -> None:
        result, binaries = self.result, {}
        for index, config in enumerate(self.configs):
            outcome = built[self.task.request(config).name]
            if isinstance(outcome, Binary):
                launches, binaries[index] = outcome.descriptor.get("launches", []), outcome
                result.configs[index].update(status="built", **peaks(launches), launches=launches)
            else:
                self._judge(index, outcome.status, outcome.message)
        if self._declared:
            binaries = {index: each for index, each in binaries.items() if each.descriptor["params"] == self._declared}
        if self.is_here and binaries:
            try:
                result.reason = self._check(binaries, pool)
            except Exception as error:  # from the op's own callbacks
                result.reason = f"{type(error).__name__}: {error}"
        if result.failures and not result.reason:
            result.reason = f"{len(result.failures)} of {len(self.configs)} configs failed"
        is_checked = all(each["status"] == "passed" for each in result.configs)
        result.status = "failed" if result.reason else "passed" if is_checked else "built"

    def _check(self, binaries: dict[int, Binary], pool: WorkerPool) -> str | None:
        """Gives the cause if the workload itself cannot be checked."""
        task = self.task
        sent = SentTask.of(task, switches_for(task.op))
        together = None if task.op.is_voted_on else _CHECKED_TOGETHER  # voters are each other's check
        left: dict[int, Candidate] = {
            index: task.candidate(self.configs[index], binary) for index, binary in binaries.items()
        }
        was_crowded = False
        while chosen := list(islice(left, together)):
            job = partial(check_job, sent=sent, candidates=[left[index] for index in chosen])
            for event in pool.run(pool.runner(self.device), job):
                match event:
                    case Tried(place, trial):
                        del left[chosen[place]]
                        self._judge(chosen[place], trial.status, trial.message)
                    case Lost(status, message, [place, *_]):
                        if left.pop(chosen[place], None):
                            self._judge(chosen[place], status, f"running it: {message}")
                    case Lost("memory") if not was_crowded:  # a new worker holds no other workload's tensors
                        was_crowded = True
                    case Lost(_, message):
                        return f"the workload cannot be prepared: {message}"
        return None

    def _judge(self, index: int, status: str, message: str) -> None:
        if status == "ok":
            self.result.configs[index].update(status="passed", check=message)
        else:
            self.result.configs[index].update(status="failed")
            config = self.configs[index]
            line = repeating_line(self.entry.op, self.entry.workload, self.device, config, bool(self.task.tensors))
            self.result.failures.append(Failure(config, status, message, line))


class _TooLargeError(ArgumentError):
    """Unlike an `ArgumentError` from an op's callback, it ends the command."""
