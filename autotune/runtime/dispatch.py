"""Turns a call into a plan once, and remembers it."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..backends import BACKENDS
from ..core import environment, torch_private
from ..core.device import Device, describe
from ..core.errors import (
    ArgumentError,
    AutotuneError,
    CompilerMissingError,
    UnsupportedError,
    warn_once,
)
from ..core.workload import TensorSpec, Workload
from ..definition.calling import call_by_name, evaluate, parameters_of
from ..definition.op import Op
from ..store.winners import Winners
from . import call_values, kernels, misses, native, settings, stand_in, variants
from .autocast import Casts, call_with_casts, casts_itself, repeat_casts
from .background import jobs
from .build_limit import BuildLimit
from .evidence import Evidence
from .fallback import obstacle_in, torch_launches
from .launch import Launch
from .native import extension
from .notices import waiting_for
from .resolution import Proved, Resolution
from .selection import Choice, torch_or_raise
from .settings import Settings
from .stand_in import StandIn
from .steps import Steps

MOST_PLANS = 2**15
"""Per op: enough for eight layers at 4,096 lengths. A size that varies can make new ones without end."""

counts = {"exact": 0, "nearest": 0, "default": 0, "torch": 0}
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
after_forgetting: list[Callable[[], None]] = []  # for others who keep decisions


def stats(detailed: bool = False) -> dict[str, int]:
    """The calls so far, by what served them: `exact`, `nearest`, `default` or `torch`.

    With `detailed`, `torch_while_building` tells how many of PyTorch's stood in for a kernel that was not ready, and
    `kernels_building` how many kernels are being built or checked in the background now.
    """
    details = {**stand_in.counts, "kernels_building": len(jobs.under_way())} if detailed else {}
    return {source: count + counts[source] for source, count in extension.counts().items()} | details


def wait() -> None:
    """Return when the kernels that are being built in the background are serving."""
    while (under_way := jobs.under_way()) or any(each.stand_ins for each in list(_dispatchers)):
        if under_way:
            with waiting_for("the kernels that are being built and checked in the background"):
                jobs.wait_for(under_way)
        for dispatcher in list(_dispatchers):
            dispatcher.follow_up()
    jobs.followed_up()
    with waiting_for("the native call path to be built, once for this version of PyTorch"):
        native.wait()


def forget_plans() -> None:
    """Make later calls see new winners."""
    for dispatcher in list(_dispatchers):
        dispatcher.plans.clear()
        dispatcher.evidence.clear()
        dispatcher.idle_on_cpu.clear()
    extension.forget()
    for callback in after_forgetting:
        callback()


@dataclass(slots=True)
class Plan:
    source: str
    launch: Launch
    through_torch: Launch | None = None  # gives the public outputs, with PyTorch's own gradient
    casts: Casts | None = None  # under autocast, gives the arguments that `launch` takes
    steps: Steps | None = None  # those of `launch`, if it is a kernel's
    is_settled: bool = True  # else it may yet be replaced, and the native path leaves it to Python
    is_stand_in: bool = False  # for a kernel that is being built, and so for one call only


class Dispatcher:
    def __init__(self, op: Op, variant: str = "", plain: Dispatcher | None = None) -> None:
        """It shares the kernels and the limit on builds of `plain`."""
        self.op, self.variant = op, variant
        self.on_miss = "tune" if variant == "tuning" else None
        self.can_stand_in = variant != "tuning" and op.has_reference  # whether PyTorch can, for a kernel
        self.plans: dict[Hashable, Plan] = {}
        self.build_limits: defaultdict[Path, BuildLimit] = plain.build_limits if plain else defaultdict(BuildLimit)
        self.evidence: dict[Path, Evidence] = plain.evidence if plain else {}  # both are by cache folder
        self.stand_ins: dict[Hashable, StandIn] = {}  # apart from the plans, so that a call which waits finds none
        self.idle_on_cpu: dict[Settings | None, bool] = {}  # whether PyTorch serves every call on a CPU
        self._recomputed: set[str] = set()  # workloads that PyTorch has stood in for under checkpointing
        self._outputs = op.output_names
        self._handed: dict[str, Launch] = {}
        _dispatchers.add(self)

    def forget(self) -> None:
        """Make later calls plan again."""
        self.plans.clear()
        self.idle_on_cpu.clear()
        extension.forget()

    @torch_private.never_compiled
    def plan(self, key: Hashable | None, arguments: Sequence[Any]) -> Plan:
        """The slow path of a call. `key` is None if the arguments gave none."""
        return self._remembered(key, self._plan_call(key, arguments))

    @torch_private.never_compiled
    def plan_under_autocast(self, key: Hashable | None, arguments: Sequence[Any]) -> Plan:
        """The plan of the cast call. It has a `through_torch` only if that can be given the arguments uncast."""
        op = self.op
        cast, plan = call_with_casts(op, lambda *cast: (cast, self._plan_call(key, cast)), *arguments)
        if plan.through_torch is not None and not casts_itself(op, arguments):
            plan.through_torch = None
        if plan.source != "torch" and not (op.route and call_by_name(op.route, dict(zip(op.names, cast, strict=True)))):
            plan.casts = repeat_casts(arguments, cast)
        return self._remembered(key, plan)

    @contextmanager
    def serving(self, workload: Workload, launch: Launch) -> Iterator[None]:
        """For a benchmark's worker, which is handed a proved kernel, and may have no template to find it by."""
        self._handed[workload.fixed().key] = launch
        self.forget()
        try:
            yield
        finally:
            self._handed.clear()
            self.forget()

    def _remembered(self, key: Hashable | None, plan: Plan) -> Plan:
        extension.start()
        if isinstance(key, tuple) and not plan.is_stand_in:
            key = (settings.current(), *key[1:])  # the very first call comes before the settings are read
            if len(self.plans) >= MOST_PLANS:
                self.plans.clear()
            self.plans[key] = plan
        return plan

    def _plan_call(self, key: Hashable | None, arguments: Sequence[Any]) -> Plan:
        with call_values.at_hand(self.op, arguments):
            return self._plan(key, arguments)

    def _plan(self, key: Hashable | None, arguments: Sequence[Any]) -> Plan:
        active = settings.current()
        if not (self.can_stand_in and variants.is_nowait() and stand_in.may_stand_in(active)):
            plan = self._waited_for(*self._inspect(arguments))
            self.stand_ins.pop(key, None)
            return plan
        found: Plan | StandIn | None = self.stand_ins.get(key)
        if not (isinstance(found, StandIn) and found.is_needed):
            found = self._without_waiting(key, *self._inspect(arguments), active)
        if isinstance(found, Plan):
            return found
        if stand_in.may_be_recomputed():
            self._recomputed.add(found.workload.key)
        launches = found.launches(arguments, partial(_expect, found.device, active))
        return Plan("torch", *launches, is_settled=False, is_stand_in=True)

    def _waited_for(self, workload: Workload, place: Device | Choice) -> Plan:
        plan = self._resolve(workload, place, settings.current(), waits=True)
        assert isinstance(plan, Plan)
        return plan

    def _without_waiting(
        self, key: Hashable | None, workload: Workload, place: Device | Choice, active: Settings
    ) -> Plan | StandIn:
        found = None
        try:
            return (found := self._resolve(workload, place, active, waits=False))
        finally:
            self.stand_ins.pop(key, None)
            if isinstance(found, StandIn):
                if len(self.stand_ins) >= MOST_PLANS:
                    self.stand_ins.clear()
                self.stand_ins[key or found] = found

    def expect(self, workload: Workload, device: Device, active: Settings) -> None:
        """Has the kernel built that such a call will need. Whatever is wrong with it, the call will say."""
        with suppress(AutotuneError):
            if self.can_stand_in and self._evidence(active).kept(workload, device) == "none":
                self._without_waiting(None, workload, device, active)

    def follow_up(self) -> None:
        """Loads the kernels whose jobs are over, and starts the next candidates of those that failed."""
        for key, each in list(self.stand_ins.items()):
            if not each.is_needed:
                with suppress(AutotuneError):
                    self._without_waiting(key, each.workload, each.device, each.active)

    def explain_now(self, arguments: Sequence[Any]) -> Choice:
        """As `explain`, which tells what serves once all builds are done."""
        choice, active = self.explain(arguments), settings.current()
        workload, place = self._inspect(arguments)
        if choice.source == "torch" or choice.config is None or isinstance(place, Choice):
            return choice
        request, evidence = choice.request(self.op, workload, place), self._evidence(active)
        job = evidence.job_of(request)
        if job and job.is_parked and job.is_under_way:
            cause = "its kernel's check needs more memory than this program can spare until autotune.wait() is called"
        elif job and job.is_under_way:
            cause = "its kernel is being built and checked in the background"
        elif self.variant != "nowait" or job or evidence.is_ready(request, choice.winner):
            return choice
        else:
            cause = "its kernel is yet to be built and checked in the background"
        if self.variant == "nowait" and self.can_stand_in and stand_in.may_stand_in(active):
            return Choice("torch", choice.config, f"{cause}; then: {choice.reason}")
        if job:
            return replace(
                choice, reason=f"{choice.reason}; {cause}, so this call would wait, and PyTorch serves layers"
            )
        return choice

    def explain(self, arguments: Sequence[Any]) -> Choice:
        workload, place = self._inspect(arguments)
        active = settings.current()
        if isinstance(place, Choice):
            return place
        failure, resolution = None, self._resolution(workload, place, active)
        for choice in resolution.choices_now(self._evidence(active)):
            if choice.source == "torch":
                return torch_or_raise(active, str(failure)) if failure else choice
            try:
                BACKENDS[place.kind].require_compiler()
            except CompilerMissingError as error:
                failure = error
                if not self._evidence(active).find(resolution.request(choice)):
                    continue
            return choice
        if failure:
            return torch_or_raise(active, str(failure))
        return Choice("exact", None, "it has no winner, and on_miss is 'tune', so the call will tune it first")

    def _inspect(self, arguments: Sequence[Any]) -> tuple[Workload, Device | Choice]:
        """The workload, and its device, or the choice for a call that no kernel will see."""
        op = self.op
        values = dict(zip(op.names, arguments, strict=True))
        tensors = {name: value for name in op.tensor_names if isinstance(value := values[name], torch.Tensor)}
        if any(tensor.is_nested and tensor.layout == torch.strided for tensor in tensors.values()):  # it has no shape
            raise UnsupportedError(f"{op.name} takes a nested tensor only with layout=torch.jagged")
        obstacle = next(filter(None, map(obstacle_in, tensors.values())), None)
        specs = {
            name: TensorSpec(tensor.shape, tensor.dtype) if obstacle else TensorSpec.of(tensor, tensor.data_ptr())  # type: ignore[arg-type]
            for name, tensor in tensors.items()
        }
        needs = (name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled())
        workload = replace(op.workload({**values, **specs}), requires_grad=frozenset(needs))
        devices = {tensor.device for tensor in tensors.values()}
        if len(devices) != 1:
            places = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors.items())
            raise ArgumentError(f"{op.name} needs its tensors on one device, but {places or 'it was given none'}")
        try:
            if obstacle:
                raise UnsupportedError(f"no template of {op.name} covers {obstacle}")
            device = describe(devices.pop())
        except UnsupportedError as error:
            return workload, torch_or_raise(settings.current(), str(error))
        if op.zeros_if_empty and any(spec.numel == 0 for spec in specs.values()):
            return workload, Choice("default", None, "an input is empty, so there is nothing to compute")
        return workload, device

    def _evidence(self, active: Settings) -> Evidence:
        if (folder := active.cache_dir) not in self.evidence:
            self.evidence[folder] = Evidence(self.op, folder)
        return self.evidence[folder]

    def _resolution(self, workload: Workload, device: Device, active: Settings, waits: bool = True) -> Resolution:
        def evidence_of(op: Op) -> Evidence:
            return (self if op is self.op else _dispatcher_of(op))._evidence(active)

        on_miss = self.on_miss or active.on_miss
        if not self.op.has_reference and on_miss != "error":  # only a search can show that a config is right
            on_miss = "tune"
        limit = self.build_limits[active.cache_dir]
        return Resolution(self.op, workload, device, active, on_miss, limit, evidence_of, waits)

    def _resolve(self, workload: Workload, place: Device | Choice, active: Settings, waits: bool) -> Plan | StandIn:
        if self.op.counts_outputs_late:
            with suppress(AutotuneError):  # PyTorch may still serve it
                self.op.output_specs(workload)
        if self._outputs != self.op.output_names:
            return self._plan_of_new_function()
        if isinstance(place, Choice):
            if place.source == "torch":
                return self._torch_plan(workload)
            return Plan(place.source, partial(_zeros, self.op.output_specs(workload).values()))
        if launch := self._handed.get(workload.key):
            return Plan("exact", launch, steps=vars(launch).get("steps"))
        if recordings := environment.recordings():
            count = misses.handler().counter(recordings, self.op, workload, place.kind)
            # If PyTorch cannot serve it, it is tuned as it is recorded.
            if not self.op.has_reference and (tuned := self._resolution(workload, place, active, True).find()):
                assert isinstance(tuned, Proved)
                own = self._kernel_plan(tuned, active)
                return Plan(own.source, partial(_counted, count, lambda *arguments: own.launch(*arguments)))
            # Not `through_torch`: the op's own backward must run, so that its workloads are seen too.
            return Plan("torch", partial(_counted, count, self._torch_plan(workload).launch))
        if found := self._resolution(workload, place, active, waits).find():
            return found if isinstance(found, StandIn) else self._kernel_plan(found, active)
        if place.kind == "cpu" and active not in self.idle_on_cpu:
            self.idle_on_cpu[active] = _is_idle(self.op, place, active)
        plan = self._torch_plan(workload)
        if workload.key in self._recomputed:  # a second pass may be to come, and must save what the first did
            plan.through_torch = None
        return plan

    def _plan_of_new_function(self) -> Plan:
        """The op has turned out to have several outputs, and its function has been generated again."""

        def call(*arguments: Any) -> tuple[Any]:
            counts["torch"] -= 1  # the new function counts this call
            return (self._function()(**dict(zip(self.op.names, arguments, strict=True))),)

        return Plan("torch", call, call)

    def _function(self) -> Callable[..., Any]:
        return getattr(self.op.function, self.variant, self.op.function)

    def _kernel_plan(self, found: Proved, active: Settings) -> Plan:
        request, binary, launch = found.request, found.binary, found.launch

        def first_launch(*arguments: Any) -> tuple[torch.Tensor | None, ...]:
            plan.launch = launch
            try:
                results = launch(*arguments)
            except Exception as error:
                if not kernels.is_refusal(str(error)):
                    raise
                warn_once(f"the driver refused a binary of {self.op.name}, which is built again: {error}")
            else:
                plan.is_settled = True
                return results
            self._evidence(active).discard(request, binary)
            with call_values.at_hand(self.op, arguments):
                other = self._waited_for(found.called, request.device)
            plan.source, plan.launch = other.source, other.launch
            results = other.launch(*arguments)
            plan.steps, plan.is_settled = other.steps, other.is_settled
            return results

        # Only a card's driver can still refuse the binary.
        plan = Plan(found.source, first_launch, steps=vars(launch)["steps"], is_settled=request.device.kind != "cuda")
        return plan

    def _torch_plan(self, workload: Workload) -> Plan:
        return Plan("torch", *torch_launches(self.op, workload))


def _is_idle(op: Op, device: Device, active: Settings) -> bool:
    """Whether PyTorch serves every workload on this kind of device."""
    rule = op.torch_if_untuned
    if active.on_miss != "nearest" or (callable(rule) and any(each.name != "device" for each in parameters_of(rule))):
        return False
    return bool(evaluate(rule, {"device": device})) and not Winners(active.cache_dir).has_any(op.name, device.kind)


def _dispatcher_of(op: Op) -> Dispatcher:
    return op.function.dispatcher  # type: ignore[attr-defined]


def prepare(op: Op, workload: Workload, device: Device) -> None:
    """Does what a call of this workload would wait for, as `on_miss` says."""
    _dispatcher_of(op)._waited_for(workload, device)


def _expect(device: Device, active: Settings, op: Op, workload: Workload) -> None:
    untuning = replace(active, on_miss="error") if active.on_miss == "tune" else active  # only a call may tune
    _dispatcher_of(op).expect(workload, device, untuning)


def _counted(count: misses.Counter, launch: Launch, *arguments: Any) -> tuple[torch.Tensor | None, ...]:
    with count(arguments):
        return launch(*arguments)


def _zeros(specs: Any, *arguments: Any) -> tuple[torch.Tensor | None, ...]:
    device = next(argument.device for argument in arguments if isinstance(argument, torch.Tensor))
    return tuple(None if spec is None else spec.empty(device).zero_() for spec in specs)
