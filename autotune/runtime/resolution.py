"""Tries a workload's choices in turn, until one has a kernel that is built and proved, or is being so."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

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
from .selection import Choice, choices, missed_as, summarise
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
    called: Workload  # the request's may stand for a range of sizes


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

    @cached_property
    def _varied(self) -> Workload | None:
        return self.op.varied(self.workload)

    def _note_miss(self, missed: Workload) -> None:
        if self._varied and not missed.varies:
            self.limit.note_fixed(self._varied, self.device.kind)

    def choices_now(self, evidence: Evidence) -> Iterator[Choice]:
        """Those that need no search."""
        return choices(self.op, self.workload, self.device, self.active, self.on_miss, self.limit, evidence)

    def find(self) -> Proved | StandIn | None:
        """None for PyTorch."""
        if settled := self._as_in_its_range():
            with suppress(MismatchError):  # this call's tensors may lie otherwise
                return None if settled.source == "torch" else self._proved(settled)
        forms = filter(None, (self.workload, self._varied))
        failed_jobs = [job for each in forms for job in self.evidence_of(self.op).failed_jobs(each, self.device)]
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

    def _as_in_its_range(self) -> Choice | None:
        """What has served another of its sizes. A program may meet a new one in each step, so this must be quick."""
        op, varied, device = self.op, self._varied, self.device
        choice = varied and self.evidence_of(op).settled_ranges.get(self._range_name(varied))
        if not (varied and choice) or any(Winners(self.active.cache_dir).find(self.workload, device)):
            return None
        is_valid = choice.source == "torch" or op.accepts(choice.config or {}, varied, device, was_tuned=True)
        return replace(choice, ranged=varied) if is_valid else None

    def _range_name(self, varied: Workload) -> Hashable:
        return varied.key, self.device, self.active, self.on_miss, self.workload.requires_grad

    def _settle_range(self, choice: Choice, found: Proved | None = None) -> None:
        evidence = self.evidence_of(self.op)
        if choice.ranged and (found is None or evidence.proves_range(found.request, found.binary, choice.winner)):
            evidence.settled_ranges[self._range_name(choice.ranged)] = choice

    def _proved(self, choice: Choice) -> Proved:
        request = self.request(choice)
        kernel = self.evidence_of(self.op).built(request)
        assert kernel is not None
        return Proved(choice.source, request, kernel.binary, self._launch(request, kernel), self.workload)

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
        yield from self.choices_now(evidence)
        op, device = self.op, self.device
        workload = missed_as(op, self.workload, device, self.limit, evidence)
        self._note_miss(workload)
        with (
            waiting_for(f"{summarise(workload)} to be tuned"),  # only `tune` leaves a call with no choice
            call_values.snapshot(op, workload, device, evidence.kept(workload, device)) as tensors,
        ):
            misses.handler().tune(op, workload, device, self.active.cache_dir, tensors)
        yield from choices(op, self.workload, device, self.active, "default", self.limit, self.evidence_of(op))

    def _first_that_works(self, traces: bool) -> Proved | StandIn | None:
        for choice in self._choices(self._evidence(traces)):
            if choice.past_limit:
                server = "PyTorch" if choice.source == "torch" else "a kernel for any shape"
                warn_once(
                    f"untuned shapes have reached their limit on builds, so {server} serves further ones; {_HINT}"
                )
            if choice.source == "torch":
                self._settle_range(choice)
                break
            try:
                if isinstance(found := self.attempt(choice, traces), Proved):
                    self._settle_range(choice, found)
                return found
            except (BuildError, MismatchError) as error:
                self.evidence_of(self.op).remember(self.request(choice), error)
                is_check = isinstance(error, CheckError)
                self._failures.append(
                    CheckError(f"{summarise(self.workload)} with {choice.config}: {error}") if is_check else error
                )
        return None

    def request(self, choice: Choice) -> Request:
        return choice.request(self.op, self.workload, self.device)

    def attempt(self, choice: Choice, traces: bool = True) -> Proved | StandIn:
        request, evidence = self.request(choice), self._evidence(traces)
        if choice.source != "exact" and not choice.past_limit:
            self.limit.spend(request.workload, self.device.kind)
            self._note_miss(request.workload)
        if kernel := evidence.built(request):
            launch = self._launch(request, kernel)
            if evidence.is_proved(request, kernel.binary, choice.winner):
                return Proved(choice.source, request, kernel.binary, launch, self.workload)
        if not self.waits and choice.past_limit and len(jobs.under_way()) >= MOST_JOBS:
            return self._stand_in(None)
        if not self.waits and (job := evidence.job_for(request, choice.winner, self.active)):
            return self._stand_in(job)
        with waiting_for(f"the kernel of {summarise(self.workload)} to be built and checked"):
            evidence.wait_for_job(request)
            kernel = evidence.built(request) or evidence.build(request, choice.winner)
            launch = self._launch(request, kernel)
            evidence.prove(request, kernel.binary, choice.winner)
        return Proved(choice.source, request, kernel.binary, launch, self.workload)

    def _launch(self, request: Request, kernel: kernels.Kernel) -> Launch:
        if kernel.descriptor.get("grid_barrier") and not self.active.allow_grid_barriers:
            raise GridBarrierError(
                f"the config {request.config} of {self.op.name} has a grid barrier, and those are off"
            )
        return make_launch(request, kernel, called=self.workload)

    def _stand_in(self, job: Job | None) -> StandIn:
        return StandIn(self.op, self.workload, self.device, self.active, job)
