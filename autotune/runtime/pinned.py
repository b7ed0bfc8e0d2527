"""`my_op.with_config(...)`: a function that runs one config, or else raises. Nothing ever serves in its place."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn

from torch.compiler import is_dynamo_compiling

from ..core import torch_private
from ..core.device import Device
from ..core.errors import (
    ArgumentError,
    BuildError,
    DefinitionError,
    UnsupportedError,
    whole_message,
)
from ..core.workload import Workload, digest
from ..definition.calling import call_by_name
from ..definition.knobs import spelled
from ..definition.op import Op
from ..store.validity import fits, is_foreign, ranked
from ..store.winners import Winners
from . import library, settings, watching
from .autocast import call_with_casts
from .autograd import Results
from .dispatch import Dispatcher, Plan
from .partial_configs import completed
from .resolution import Proved
from .selection import Choice, summarise
from .settings import Settings
from .stand_in import StandIn


class _Named:
    pass


def configurer(op: Op, make_entry: Callable[..., Any]) -> Callable[..., Callable[..., Any]]:
    """The op's `with_config`."""
    by_spelling: dict[str, Any] = {}
    named = _Named()

    def make(**knobs: Any) -> Any:
        # To torch.library it is an op of its own, so that a compiled graph runs this config too.
        twin = copy.copy(op)
        twin.function = make_entry(twin, pinned=PinnedDispatcher(op, knobs))
        twin.function.definition, twin.function.tune = op, op.function.tune
        twin.function.with_config = lambda **more: with_config(**knobs | more)
        return twin.function

    hashed = lru_cache(maxsize=None, typed=True)(make)

    @torch_private.constant_when_traced
    def _autotune_config_name(**knobs: Any) -> str:
        """Dynamo inlines only a function that it has read from somewhere. It keeps the name in a global called so."""
        setattr(named, name := f"config_{digest(_spelled(knobs))}", with_config(**knobs))
        return name

    def with_config(**knobs: Any) -> Any:
        """The op with these knobs. Those that are left out keep the winner's values, or else the default's.

        The config is checked before it runs. If it cannot run, the call raises, and nothing serves in its place.
        """
        if is_dynamo_compiling():
            name = _autotune_config_name(**knobs)
            return getattr(named, name)
        try:
            return hashed(**knobs)
        except TypeError:  # a list or a mapping
            if (key := repr(knobs)) not in by_spelling:
                by_spelling[key] = make(**copy.deepcopy(knobs))
            return by_spelling[key]

    return with_config


def _spelled(knobs: Mapping[str, Any]) -> Any:
    try:
        return spelled(knobs)
    except DefinitionError as error:
        raise ArgumentError(str(error)) from None


class PinnedDispatcher(Dispatcher):
    """Its calls wait for their builds and checks, and have no limit on builds."""

    def __init__(self, op: Op, knobs: Mapping[str, Any]) -> None:
        super().__init__(op)
        self.can_stand_in = False
        self.knobs, self._name = knobs, f"{op.name}.with_config({_listed(_spelled(knobs))})"

    def overrides(self, twin: Op) -> dict[str, Any]:
        """Of the names in the generated function, those through which another config or PyTorch could serve."""
        op, knobs, call_operator = self.op, self.knobs, library.caller(twin)

        def call_traced(*arguments: Any) -> Results | None:
            return call_operator(*arguments) if watching.is_traced() or torch_private.dispatch_mode_count() else None

        return {
            "_variant_of": partial(_routed, op.name, knobs),
            "_call_traced": call_traced,
            "_call_transformed": lambda *arguments: self._refuse("no template covers the transforms of torch.func"),
        }

    def explain_call(self, values: Mapping[str, Any]) -> Choice:
        op = self.op
        if op.route is not None and (routed := call_by_name(op.route, values)) is not None:
            function: Any = _routed(op.name, self.knobs, routed[0])
            if hasattr(function, "dispatcher"):
                bound = function.definition.signature.bind(**routed[1])
                bound.apply_defaults()
                return function.dispatcher.explain_call(bound.arguments)
            values = {**values, **routed[1]}
        arguments = [values[name] for name in op.names]
        if op.autocast != "keep" and torch_private.is_any_autocast_enabled():
            return call_with_casts(op, lambda *cast: self.explain(cast), *arguments)
        return self.explain(arguments)

    def explain(self, arguments: Sequence[Any]) -> Choice:
        workload, place = self._inspect(arguments)
        return self._without_kernel(place) if isinstance(place, Choice) else self._choice(workload, place)

    def _resolve(self, workload: Workload, place: Device | Choice, active: Settings, waits: bool) -> Plan | StandIn:
        self.op.output_specs(workload)  # which may show that the op has more outputs
        if self._outputs != self.op.output_names:
            return self._plan_of_new_function()
        if isinstance(place, Choice):
            return super()._resolve(workload, self._without_kernel(place), active, waits)
        choice = self._choice(workload, place)
        try:
            proved = self._resolution(workload, place, active).attempt(choice)
            assert isinstance(proved, Proved)
            return self._kernel_plan(proved, active)
        except BuildError as error:
            message = f"{summarise(workload)} with {choice.config}: {whole_message(error)}"
            raise type(error)(message) from error.__cause__
        finally:
            self._evidence(active).forget_failures()  # the next call may find more memory

    def _choice(self, workload: Workload, device: Device) -> Choice:
        """A stale winner counts, since whoever is editing a kernel wants its other knobs to stay as they were."""
        op, active = self.op, settings.current()
        for winner in ranked(Winners(active.cache_dir), op, workload, device):
            tuned = winner.config if active.allow_grid_barriers else winner.runner_up
            if tuned is not None and not is_foreign(winner, op) and fits(winner, tuned, op, workload, device):
                config = completed(op, workload, device, self.knobs, tuned)
                source = "exact" if config == tuned else "default"
                return Choice(source, config, f"{self._name}, with the winner's other knobs")
        config = completed(op, workload, device, self.knobs, None)
        return Choice("default", config, f"{self._name}, with the default's other knobs")

    def _without_kernel(self, choice: Choice) -> Choice:
        if choice.source == "torch":
            self._refuse(choice.reason)
        return choice

    def _function(self) -> Callable[..., Any]:
        return self.op.function.with_config(**self.knobs)

    def _refuse(self, cause: str) -> NoReturn:
        raise UnsupportedError(f"{self._name} cannot serve this call: {cause}")


def _routed(name: str, knobs: Mapping[str, Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """What serves a call that the op's `route` passes to an op, or to a `partial` over one. Dynamo must read it."""
    if hasattr(function, "with_config"):
        return function.with_config(**knobs)
    if isinstance(function, partial) and any(hasattr(each, "with_config") for each in (function.func, *function.args)):
        first, *others = [
            each.with_config(**knobs) if hasattr(each, "with_config") else each
            for each in (function.func, *function.args)
        ]
        return partial(first, *others, **function.keywords)
    server = getattr(function, "__name__", "a function")
    raise UnsupportedError(f"the route of {name} passes this call to {server}, which is no op and takes no config")


def _listed(knobs: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in knobs.items())
