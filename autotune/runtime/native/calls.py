"""Teaches the extension the plans of one op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from ...backends import BACKENDS
from ...core import torch_private
from ...definition.op import Op
from .. import codegen, settings
from ..launch import raise_copy
from ..steps import Copy, Flag, New, Number, Steps, View
from . import extension
from .gradient import gradient_of

if TYPE_CHECKING:
    from ..autograd import Passes
    from ..dispatch import Dispatcher, Plan

MOST_PLANS = 2**15


class NativeCalls:
    call: Callable[..., Any] | None = None
    """Takes whether autocast applies, and the op's arguments. Gives its results, or else `NotImplemented`."""

    def __init__(
        self, op: Op, dispatcher: Dispatcher, find_plan: Callable[..., Plan | None], passes: Callable[[], Passes]
    ) -> None:
        self.op, self.dispatcher, self.find_plan, self.passes = op, dispatcher, find_plan, cache(passes)
        self.plans: Any = None
        self._results = len(op.public_names)  # its function's; an op that turns out to have more gets a new one
        self._served: set[str] = set()
        extension.add_user(self)

    def attach(self) -> None:
        by_type = [codegen.is_keyed_by_type(self.op, each) for each in self.op.arguments]
        self.plans = extension.module.Plans(by_type, bool(self.op.modes), MOST_PLANS, self._teach)
        self.call = self.plans.caller()

    def forget(self) -> None:
        if self.plans is not None:
            self.plans.clear()

    def learn(self, operator: str, arguments: tuple[Any, ...]) -> None:
        """A torch.library operator has reached Python with these arguments. The next time it will not."""
        if self.plans is None or not settings.current().allow_native:
            return
        if operator not in self._served:
            self._served.add(operator)
            self.plans.serve_operator(operator)
        self.plans.learn(arguments)

    @torch_private.never_compiled
    def _teach(self, arguments: Sequence[Any], casting: bool) -> Any:
        """None to be asked again at the next call."""
        op, native = self.op, extension.module
        if not settings.current().allow_native:
            return native.Plan.for_python()
        if op.counts_outputs_late:  # planning may generate its function again, which the Python path allows for
            return None
        # A stand-in's plan is made anew for each call, and Python will do that.
        plan = self.find_plan(*arguments, casting, not self.dispatcher.stand_ins)
        if plan is None or not plan.is_settled:
            return None
        if plan.through_torch is not None:
            return native.Plan.for_torch(native.Held(_returning(plan.through_torch, self._results)))
        cast = plan.casts and plan.casts(*arguments) if casting else arguments
        if plan.steps is None or cast is None:
            return native.Plan.for_python()
        backend = BACKENDS[plan.steps.device.kind]
        if not (address := backend.address_of(plan.steps.function)):
            return native.Plan.for_python()
        positions = _positions(op, plan.steps)
        outputs = dict(zip(op.output_names, plan.steps.results, strict=True))
        return native.Plan.for_kernel(
            extension.SOURCES.index(plan.source),
            _launch(plan.steps, address, backend.TAKES_POINTERS, positions),
            [positions.get(outputs[name], -1) for name in op.public_names],
            [(index, after) for index, after in enumerate(cast) if after is not arguments[index]],
            gradient_of(op, self.passes(), cast, plan.steps.results, positions),
        )


def _returning(function: Callable[..., tuple[Any, ...]], count: int) -> Callable[..., Any]:
    """The public results, as the op returns them."""
    if count == 1:
        return getattr(function, "unwrapped", lambda *arguments: function(*arguments)[0])
    return lambda *arguments: tuple(function(*arguments)[:count]) or None


def _positions(op: Op, steps: Steps) -> dict[str | None, int]:
    made = [step.name for step in (*steps.before, *steps.after) if isinstance(step, New)]
    return {name: position for position, name in enumerate(dict.fromkeys([*op.names, *made]))}


def _launch(steps: Steps, address: int, takes_pointers: bool, positions: dict[str | None, int]) -> Any:
    native = extension.module

    def translated(step: New | Copy | Number | Flag | View) -> Any:
        match step:
            case New(name, spec, _, is_zeroed):
                return native.New(positions[name], spec.shape, spec.element_strides, spec.torch_dtype, is_zeroed)
            case Copy(target, source):
                return native.Copy(positions[target], positions[source])
            case Number(kind, argument, value):
                return native.Number(kind is float, positions.get(argument, -1), value)
            case Flag(_, error):
                return native.Flag(native.Held(partial(raise_copy, error)))
            case View(name, _, declared):
                dtype = (0, 0, 0) if takes_pointers else _dlpack_type(declared.dtype)
                return native.View(positions[name], declared.shape, declared.element_strides, dtype)

    return native.Launch(
        steps.device.torch,
        address,
        takes_pointers,
        len(positions),
        *([translated(each) for each in part] for part in (steps.before, steps.passed, steps.after)),
        [positions[name] for name in steps.mutated],
        [-1 if name is None else positions[name] for name in steps.results],
        native.Held(steps.function),
    )


def _dlpack_type(name: str) -> tuple[int, int, int]:
    import tvm_ffi

    dtype = tvm_ffi.dtype(name)
    return dtype.type_code, dtype.bits, dtype.lanes
