"""Tries a workload's choices in turn, until one has a kernel that is built and proved, or is being so."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..backends.request import Request
from ..core.device import Device
from ..core.errors import (
    AutotuneError,
    BuildError,
    CheckError,
    GridBarrierError,
    MismatchError,
    NotTunedError,
    UnsupportedError,
    warn_once,
)
from ..core.workload import Workload
from ..definition.op import Op
from ..store.binaries import Binary
from ..store.programs import UntracedError
from ..store.validity import ranked
from ..store.winners import Winners
from . import call_values, kernels, misses
from .background import Job, jobs
from .build_limit import BuildLimit
from .evidence import Evidence
from .launch import Launch, make_launch
from .notices import waiting_for
from .selection import Choice, choices, summarise
from .settings import Settings
from .stand_in import StandIn

MOST_JOBS = 256
"""Past the limit on builds each new shape still needs a check, and shapes may come faster than those are done."""

_HINT = "`autotune record` and `autotune tune` give each its own"


@dataclass(frozen=True)
class Proved:
    source: str
    request: Request
    binary: Binary
    launch: Launch


@dataclass
class Resolution:
    """Unless it `waits`, it leaves builds and checks to the background, and gives a `StandIn`."""

    op: Op
    workload: Workload
    device: Device
    active: Settings
    on_miss: str
    limit: BuildLimit
    evidence_of: Callable[[Op], Evidence]  # asked each time, since tuning replaces it
    waits: bool
    _failures: list[AutotuneError] = field(default_factory=list)

    def choices_now(self, evidence: Evidence) -> Iterator[Choice]:
        """Those that need no search."""
        refusal = self.limit.refusal(self.workload, self.device.kind)
        return choices(self.op, self.workload, self.device, self.active, self.on_miss, refusal, evidence)

    def find(self) -> Proved | StandIn | None:
        """None for PyTorch."""
        failed_jobs = self.evidence_of(self.op).failed_jobs(self.workload, self.device)
        failures = self._failures = [job.failure for job in failed_jobs if job.failure]
        try:
            if found := self._first_that_works(traces=True) if self.waits else self._without_tracing():
                return found
        except BuildError as error:  # from tuning on a miss
            failures.append(error)
        except (NotTunedError, UnsupportedError):
            if not failures:
                raise
        finally:
            jobs.followed_up(failed_jobs)
        if failures and not (self.active.allow_torch and self.op.has_reference):
            self.evidence_of(self.op).forget_failures()  # the next call may find more memory
            raise failures[0]
        if failures:
            warn_once(f"PyTorch is serving calls in place of a kernel: {failures[0]}")
        return None

    def _without_tracing(self) -> Proved | StandIn | None:
        try:
            return self._first_that_works(traces=False)
        except UntracedError as error:  # of a winner, which is stale unless it traces to the program that won
            request = error.request  # it may be of a backward op
        winners = ranked(Winners(self.active.cache_dir), request.op, request.workload, self.device)
        winner = next((each for each in winners if each.finalist(request.config)), None)
        if job := self.evidence_of(request.op).without_tracing().job_for(request, winner, self.active):
            return self._stand_in(job)
        return self._first_that_works(traces=True)

    def _evidence(self, traces: bool) -> Evidence:
        return self.evidence_of(self.op) if traces else self.evidence_of(self.op).without_tracing()

    def _choices(self, evidence: Evidence) -> Iterator[Choice]:
        op, workload, device = self.op, self.workload, self.device
        yield from self.choices_now(evidence)
        with (
            waiting_for(f"{summarise(workload)} to be tuned"),  # only `tune` leaves a call with no choice
            call_values.snapshot(op, workload, device, evidence.kept(workload, device)) as tensors,
        ):
            misses.handler().tune(op, workload, device, self.active.cache_dir, tensors)
        yield from choices(op, workload, device, self.active, "default", None, self.evidence_of(op))

    def _first_that_works(self, traces: bool) -> Proved | StandIn | None:
        for choice in self._choices(self._evidence(traces)):
            if choice.past_limit:
                server = "PyTorch" if choice.source == "torch" else "a kernel for any shape"
                warn_once(
                    f"untuned shapes have reached their limit on builds, so {server} serves further ones; {_HINT}"
                )
            if choice.source == "torch":
                break
            try:
                return self.attempt(choice, traces)
            except (BuildError, MismatchError) as error:
                self.evidence_of(self.op).remember(self.request(choice), error)
                is_check = isinstance(error, CheckError)
                self._failures.append(
                    CheckError(f"{summarise(self.workload)} with {choice.config}: {error}") if is_check else error
                )
        return None

    def request(self, choice: Choice) -> Request:
        return Request.of(self.op, self.workload, choice.config or {}, self.device)

    def attempt(self, choice: Choice, traces: bool = True) -> Proved | StandIn:
        request, evidence = self.request(choice), self._evidence(traces)
        if choice.source != "exact" and not choice.past_limit:
            self.limit.spend(self.workload, self.device.kind)
        if kernel := evidence.built(request):
            launch = self._launch(request, kernel)
            if evidence.is_proved(request, kernel.binary, choice.winner):
                return Proved(choice.source, request, kernel.binary, launch)
        if not self.waits and choice.past_limit and len(jobs.under_way()) >= MOST_JOBS:
            return self._stand_in(None)
        if not self.waits and (job := evidence.job_for(request, choice.winner, self.active)):
            return self._stand_in(job)
        with waiting_for(f"the kernel of {summarise(self.workload)} to be built and checked"):
            evidence.wait_for_job(request)
            kernel = evidence.built(request) or evidence.build(request, choice.winner)
            launch = self._launch(request, kernel)
            evidence.prove(request, kernel.binary, choice.winner)
        return Proved(choice.source, request, kernel.binary, launch)

    def _launch(self, request: Request, kernel: kernels.Kernel) -> Launch:
        if kernel.descriptor.get("grid_barrier") and not self.active.allow_grid_barriers:
            raise GridBarrierError(
                f"the config {request.config} of {self.op.name} has a grid barrier, and those are off"
            )
        return make_launch(request, kernel)

    def _stand_in(self, job: Job | None) -> StandIn:
        return StandIn(self.op, self.workload, self.device, self.active, job)
