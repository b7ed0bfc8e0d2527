"""What is known for and against running a config on a workload. Where nothing is, it has the kernel checked."""

from __future__ import annotations

import copy
import os
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..backends import BACKENDS
from ..backends.request import Request
from ..checking.given import Kept
from ..core.device import Device
from ..core.environment import WORKER_TEMP
from ..core.errors import AutotuneError, CheckError, CompilerMissingError, GridBarrierError
from ..core.workload import Workload
from ..definition.op import Op
from ..definition.reference import is_complete, reference_hash
from ..definition.tolerance import tolerances
from ..store.binaries import Binaries, Binary
from ..store.files import Lock
from ..store.programs import UntracedPrograms
from ..store.proofs import Proofs, Sizes, Verdict
from ..store.trials import VERDICTS, TrialLog, check_of, standing_failures
from ..store.winners import Winner, Winners
from . import call_values, kernels, misses
from .background import Job, jobs
from .settings import Settings


class Evidence:
    """Of one op in one cache folder."""

    def __init__(self, op: Op, cache_dir: Path) -> None:
        self.op, self.cache_dir, self.binaries = op, cache_dir, Binaries(cache_dir)
        self._kernels: dict[Hashable, kernels.Kernel] = {}
        self._references: dict[str, str] = {}
        self._failures: dict[Hashable, str] = {}  # in this process, and perhaps in no other
        self._uncheckable: dict[Hashable, str] = {}
        self._refused: set[Hashable] = set()
        self._jobs: dict[Hashable, Job] = {}
        self._kept: dict[Hashable, Kept] = {}
        self.settled_ranges: dict[Hashable, Any] = {}  # the choice that serves all sizes of each
        self._tracing = self  # in a view too

    def against(self, request: Request, winner: Winner | None = None) -> str | None:
        """Why it must not run, if that is known without building or running anything."""
        if failure := self._failures.get(request.name):
            return failure
        binary = None
        with suppress(AutotuneError):  # building it will say what is wrong with the template
            if self.binaries.programs.may_be_stored(request):
                binary = self.find(request)
                if refutation := self._refutation(request, binary):
                    return refutation
        obstacle = self._uncheckable.get(_place(request))
        return None if binary and obstacle and self._proofs(request, binary).prove(winner) else obstacle

    def find(self, request: Request) -> Binary | None:
        kernel = self._kernels.get(request.name)
        return kernel.binary if kernel else self.binaries.find(request)

    def without_tracing(self) -> Evidence:
        """A view of it, which raises `UntracedError` rather than import TileLang."""
        view = copy.copy(self)
        view.binaries = copy.copy(self.binaries)
        view.binaries.programs = UntracedPrograms(self.binaries.programs, self.binaries.folder)
        return view

    def built(self, request: Request) -> kernels.Kernel | None:
        """The kernel, if it needs no build. It may not have been proved."""
        is_new = request.name not in self._kernels and self.binaries.programs.may_be_stored(request)
        if is_new and (kernel := kernels.find(request, self.binaries)):
            self._kernels[request.name] = kernel
        return self._kernels.get(request.name)

    def build(self, request: Request, winner: Winner | None) -> kernels.Kernel:
        if not ((winner and winner.program) or WORKER_TEMP in os.environ):
            misses.handler().prepare_check(request.device)
        kernel = self._kernels[request.name] = kernels.obtain(request, self._tracing.binaries)
        return kernel

    def is_proved(self, request: Request, binary: Binary, winner: Winner | None) -> bool:
        """Raises `CheckError` if it is known to be wrong."""
        if refutation := self._refutation(request, binary):
            raise CheckError(refutation)
        return request.name not in self._refused and self._proofs(request, binary).prove(winner)

    def proves_range(self, request: Request, binary: Binary, winner: Winner | None) -> bool:
        """Whether it has passed at both ends of its workload's range."""
        workload = request.workload
        ends = (workload.resized(lambda name, _, end=end: workload.ranges[name][end]) for end in (0, 1))
        return all(self._proofs(replace(request, workload=each), binary).prove(winner) for each in ends)

    def is_ready(self, request: Request, winner: Winner | None) -> bool:
        """Whether it is built and proved, as far as can be told without loading it."""
        with suppress(AutotuneError):
            binary = self.find(request) if self.binaries.programs.may_be_stored(request) else None
            return binary is not None and self.is_proved(request, binary, winner)
        return False

    def prove(self, request: Request, binary: Binary, winner: Winner | None) -> None:
        """Raises `CheckError` unless the binary has passed the check on this workload, now or before."""
        if self.is_proved(request, binary, winner):
            return
        if WORKER_TEMP in os.environ:  # its caller may hold the lock
            raise CheckError("it is called from within a check")
        with kernels.saving_work(self.check_lock(request, binary)):
            if self.is_proved(request, binary, winner):  # by another process, while we waited
                return
            status, message = self._check(request, binary)
            if status == "memory" and request.device.kind == "cuda" and not torch.cuda.is_current_stream_capturing():
                torch.cuda.empty_cache()
                status, message = self._check(request, binary)
        self.conclude(request, binary, status, message)

    def check_lock(self, request: Request, binary: Binary) -> Lock:
        return self.binaries.lock(self._proofs(request, binary).path.stem)

    def _check(self, request: Request, binary: Binary) -> tuple[str, str]:
        kept = self.kept(request.workload, request.device)
        with call_values.snapshot(self.op, request.workload, request.device, kept) as tensors:
            status, message, sizes = misses.handler().check(request, binary, self.cache_dir, tensors, kept)
        if status == "ok" or tensors is None:  # one call's values may be invalid, and the message may quote them
            self.record(request, binary, status, message, sizes)
        return status, message

    def kept(self, workload: Workload, device: Device) -> Kept:
        """Which tensors a check of the workload must take from a call."""
        if (key := (workload.ranged().key, device)) not in self._kept:
            self._kept[key] = call_values.kept_for(Winners(self.cache_dir), self.op, workload, device)
        return self._kept[key]

    def record(self, request: Request, binary: Binary, status: str, message: str, sizes: Sizes) -> None:
        """Stores the outcome of a check, if another check would have the same."""
        if status == "ok" or (status in VERDICTS and is_complete(self._reference(request))):
            failure = None if status == "ok" else message
            self._proofs(request, binary).add(Verdict(tolerances(self.op, request.workload), sizes, failure))

    def conclude(self, request: Request, binary: Binary, status: str, message: str) -> None:
        """Raises `CheckError` unless that is the outcome of a check that it has passed."""
        if status in ("unchecked", "memory"):
            self._uncheckable[_place(request)] = f"it cannot be checked: {message}"
            raise CheckError(self._uncheckable[_place(request)])
        if status == "machine" and kernels.is_refusal(message):
            self.discard(request, binary)
        if status != "ok":
            raise CheckError(f"it failed its check: {message}")

    def job_of(self, request: Request) -> Job | None:
        """The one that is under way for it, or that is over and was for these very sizes."""
        job = self._jobs.get(_job_name(request))
        if job is None or job.is_inherited:
            return None
        return job if job.is_under_way or job.request.workload.dynamic_sizes == request.workload.dynamic_sizes else None

    def wait_for_job(self, request: Request) -> None:
        """If it has one. Raises that job's failure."""
        if (job := self.job_of(request)) and job.is_under_way:
            jobs.wait_for([job])
        if job and job.failure:
            raise job.failure

    def failed_jobs(self, workload: Workload, device: Device) -> list[Job]:
        failed = [job for job in list(self._jobs.values()) if job.failure]
        return [job for job in failed if _place(job.request) == (workload.key, device)]

    def job_for(self, request: Request, winner: Winner | None, active: Settings) -> Job | None:
        """Starts one, unless one is under way. None if nothing more can be done for it in the background."""
        if job := self.job_of(request):
            return job if job.is_under_way else None
        if self.kept(request.workload, request.device) != "none":  # the call's values would be gone by then
            return None
        try:
            BACKENDS[request.device.kind].require_compiler()
        except CompilerMissingError:
            if not os.path.isdir(self.binaries.folder):
                raise
            if not self.built(request):  # a trace may yet find its binary
                return None
        self._reference(request)  # on this thread, since it runs a user's reference and resets the random state
        job = self._jobs[_job_name(request)] = Job(request, winner, self._tracing, active.allow_grid_barriers)
        jobs.start(job)
        return job

    def remember(self, request: Request, error: AutotuneError) -> None:
        if not isinstance(error, CompilerMissingError | GridBarrierError):  # these can change
            self._failures[request.name] = str(error)

    def forget_failures(self) -> None:
        self._failures.clear()
        self._uncheckable.clear()
        for name in [name for name, job in list(self._jobs.items()) if job.failure]:
            self._jobs.pop(name, None)

    def discard(self, request: Request, binary: Binary) -> None:
        """The driver has refused its binary. Whatever is built in its place is checked first."""
        self._refused.add(request.name)
        self.settled_ranges.clear()
        self._kernels.pop(request.name, None)
        self.binaries.discard(binary)

    def _refutation(self, request: Request, binary: Binary | None) -> str | None:
        workload, program = request.workload, self.binaries.programs.of(request).program
        keys = dict.fromkeys([workload.key, workload.ranged().key])
        logs = (TrialLog(self.cache_dir, request.device.name, workload.op, key) for key in keys)
        trials = [
            each for log in logs for each in log.read() if (each.config, each.program) == (request.config, program)
        ]
        verdicts = self._proofs(request, binary).read() if binary else []
        if not (trials or verdicts):
            return None
        allowed = tolerances(self.op, workload)
        failures = standing_failures(trials)
        has_failed = failures or any(each.failure for each in verdicts)
        if has_failed and self.kept(workload, request.device) != "none":  # generated inputs tell nothing
            failures, verdicts = [each for each in failures if each.given or each.built_with is None], []
        for trial in failures:
            # One that has no binary took its builder down, and would do the same here.
            is_same = trial.built_with is None or (binary and trial.built_with == binary.built_with)
            if is_same and trial.check == check_of(self._reference(request), allowed):
                return f"it failed its check when it was tuned: {trial.message}"
        if any(each.proves(workload, allowed) for each in verdicts):  # at this size, whatever it does at others
            return None
        return next((f"it failed its check: {each.failure}" for each in verdicts if each.refutes(allowed)), None)

    def _proofs(self, request: Request, binary: Binary) -> Proofs:
        return Proofs(self.cache_dir, request, binary, self._reference(request))

    def _reference(self, request: Request) -> str:
        if request.workload.key not in self._references:
            self._references[request.workload.key] = reference_hash(self.op, request.workload)
        return self._references[request.workload.key]


def _job_name(request: Request) -> Hashable:
    """One check covers dynamic sizes from half to twice its own, or else the range that the name has."""
    sizes = () if request.workload.is_ranged else request.workload.dynamic_sizes.values()
    return request.name, *(size.bit_length() for size in sizes)


def _place(request: Request) -> Hashable:
    return request.workload.key, request.device
