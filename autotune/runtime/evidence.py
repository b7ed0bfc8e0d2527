"""What is known for and against running a config on a workload. Where nothing is, it has the kernel checked."""

from __future__ import annotations

import os
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

import torch

from ..backends.request import Request
from ..core.environment import WORKER_TEMP
from ..core.errors import AutotuneError, CheckError, CompilerMissingError, GridBarrierError
from ..definition.op import Op
from ..definition.reference import is_complete, reference_hash
from ..definition.tolerance import tolerances
from ..store.binaries import Binaries, Binary
from ..store.proofs import Proofs, Verdict
from ..store.trials import VERDICTS, TrialLog, check_of, standing_failures
from ..store.winners import Winner
from . import kernels, misses


class Evidence:
    """Of one op in one cache folder."""

    def __init__(self, op: Op, cache_dir: Path) -> None:
        self.op, self.cache_dir, self.binaries = op, cache_dir, Binaries(cache_dir)
        self._kernels: dict[Hashable, kernels.Kernel] = {}
        self._references: dict[str, str] = {}
        self._failures: dict[Hashable, str] = {}  # in this process, and perhaps in no other
        self._uncheckable: dict[Hashable, str] = {}
        self._refused: set[Hashable] = set()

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

    def obtain(self, request: Request, winner: Winner | None) -> kernels.Kernel:
        """Builds the kernel if need be. It has not been proved."""
        if request.name not in self._kernels:
            is_built = self.binaries.programs.may_be_stored(request) and self.binaries.find(request)
            if not (is_built or (winner and winner.program) or WORKER_TEMP in os.environ):
                misses.handler().prepare_check(request.device)
            self._kernels[request.name] = kernels.obtain(request, self.binaries)
        return self._kernels[request.name]

    def prove(self, request: Request, binary: Binary, winner: Winner | None) -> None:
        """Raises `CheckError` unless the binary has passed the check on this workload, now or before."""

        def is_settled() -> bool:
            if refutation := self._refutation(request, binary):
                raise CheckError(refutation)
            return request.name not in self._refused and self._proofs(request, binary).prove(winner)

        if is_settled():
            return
        if WORKER_TEMP in os.environ:  # its caller may hold the lock
            raise CheckError("it is called from within a check")
        with kernels.saving_work(self.binaries.lock(self._proofs(request, binary).path.stem)):
            if is_settled():  # by another process, while we waited
                return
            status, message = self._check(request, binary)
            if status == "memory" and request.device.kind == "cuda" and not torch.cuda.is_current_stream_capturing():
                torch.cuda.empty_cache()
                status, message = self._check(request, binary)
        if status in ("unchecked", "memory"):
            self._uncheckable[_place(request)] = f"it cannot be checked: {message}"
            raise CheckError(self._uncheckable[_place(request)])
        if status == "machine" and kernels.is_refusal(message):
            self.discard(request)
        if status != "ok":
            raise CheckError(f"it failed its check: {message}")

    def _check(self, request: Request, binary: Binary) -> tuple[str, str]:
        status, message, sizes = misses.handler().check(request, binary, self.cache_dir)
        if status == "ok" or (status in VERDICTS and is_complete(self._reference(request))):
            failure = None if status == "ok" else message
            self._proofs(request, binary).add(Verdict(tolerances(self.op, request.workload), sizes, failure))
        return status, message

    def remember(self, request: Request, error: AutotuneError) -> None:
        if not isinstance(error, CompilerMissingError | GridBarrierError):  # these can change
            self._failures[request.name] = str(error)

    def forget_failures(self) -> None:
        self._failures.clear()
        self._uncheckable.clear()

    def discard(self, request: Request) -> None:
        """The driver has refused its binary. Whatever is built in its place is checked first."""
        self._refused.add(request.name)
        if kernel := self._kernels.pop(request.name, None):
            self.binaries.discard(kernel.binary)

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
        for trial in standing_failures(trials):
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


def _place(request: Request) -> Hashable:
    return request.workload.key, request.device
