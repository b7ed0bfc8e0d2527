"""Whether a fused op should take the place of the separate calls that a model would otherwise make."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core import environment, torch_private
from ..core.device import describe
from ..core.errors import AutotuneError, DefinitionError
from ..core.workload import FULL_ALIGNMENT, TensorSpec, Workload, digest
from ..definition.modes import MODES
from ..definition.op import Op
from ..store.winners import Winners
from . import compiling, dispatch, guards, library, misses, settings, tracing, watching
from .costs import against_separate
from .fallback import obstacle_in
from .selection import Choice, backward_calls, summarise
from .settings import state

Calls = list[tuple[Op, Workload]]

_PLAIN = (Tensor, torch.nn.Parameter)
_KINDS = ("cpu", "cuda") if torch.version.cuda else ("cpu",)
_FIRST = "<the first tensor>"  # marks a graph's question as a `_Shape`


class _Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: torch.dtype
    requires_grad: bool


@dataclass(frozen=True)
class _Question:
    """A call, without its tensors. A compiled graph's is asked again after tuning."""

    arguments: tuple[Any, ...]  # with a `_Layout` for each tensor
    place: torch.device
    autocast: torch.dtype | None
    records_gradient: bool
    is_compiled: bool

    @classmethod
    def of(cls, arguments: Sequence[Any], is_compiled: bool) -> _Question | str:
        """Or why it cannot be asked."""
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if len({each.device for each in tensors}) != 1:
            return "its tensors are not on one device"
        if any(each.is_nested or each.layout != torch.strided for each in tensors):
            return "a tensor is nested or sparse"
        if is_compiled and compiling.is_symbolic([*arguments, *(each.shape for each in tensors)]):
            return "its sizes are symbolic"
        if not is_compiled and (obstacle := next(filter(None, map(obstacle_in, tensors)), None)):
            return f"no template covers {obstacle}"

        def described(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return compiling.example(value)
            offset = value.storage_offset() if is_compiled else value.data_ptr() % FULL_ALIGNMENT // value.itemsize
            shape, strides, offset = compiling.example([value.shape, value.stride(), offset])
            return _Layout(shape, strides, offset, value.dtype, value.requires_grad)

        if (place := tensors[0].device).type not in _KINDS:
            return f"there is no back end for {place}"
        autocast = torch.get_autocast_dtype(place.type) if torch.is_autocast_enabled(place.type) else None
        return cls(tuple(map(described, arguments)), place, autocast, torch.is_grad_enabled(), is_compiled)

    def calls_of(self, function: Callable[..., Any]) -> Calls:
        """It is run on tensors without values. A checkpoint must not see what that saves."""
        with (
            library.listening,
            torch.inference_mode(False),
            torch.set_grad_enabled(self.records_gradient),
            torch.autograd.graph.saved_tensors_hooks(lambda saved: None, lambda nothing: nothing),
            torch.autocast(self.place.type, self.autocast, self.autocast is not None, cache_enabled=False),
            torch_private.FakeTensorMode(),
        ):
            arguments = [self._tensor(each) if isinstance(each, _Layout) else each for each in self.arguments]
            with _Listener() as listener:
                function(*arguments)
        return listener.calls

    def _tensor(self, layout: _Layout) -> Tensor:
        span = layout.offset + sum(size * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
        memory = torch.empty(span + 1, dtype=layout.dtype, device=self.place)
        return memory.as_strided(layout.shape, layout.strides, layout.offset).requires_grad_(layout.requires_grad)


class _Shape(NamedTuple):
    """A compiled graph's question about the op's first tensor alone."""

    sizes: tuple[int, ...]

    @classmethod
    def of(cls, first: Tensor) -> _Shape | str:
        if first.is_nested or compiling.is_symbolic([first.shape]):
            return "its sizes are symbolic"
        return cls(tuple(compiling.example(first.shape)))


class _Listener(library.OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Calls = []
        self._records_gradient = torch.is_grad_enabled()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op := library.op_behind(func):
            given = dict(zip(op.names, args, strict=True))
            tensors = {name: each for name, each in given.items() if isinstance(each, Tensor)}
            specs = {name: TensorSpec.of(x, int(x.storage_offset()) * x.itemsize) for name, x in tensors.items()}
            needs = frozenset(name for name, each in tensors.items() if each.requires_grad and self._records_gradient)
            self.calls.append((op, replace(op.workload(given | specs), requires_grad=needs)))
        return func(*args, **(kwargs or {}))


class _Verdict(NamedTuple):
    refusal: str | None
    counters: Sequence[misses.Counter] = ()  # of the fused workloads, during a recording

    def note(self) -> None:
        for count in self.counters:
            with count(()):
                pass


class FusedCall:
    """Tells a fusion or a pattern where `op` was measured to gain over the calls that it would replace.

    `separate` makes those calls. `fused` takes the same arguments and makes one call of `op`, and by default is `op`.
    Both are only run on tensors without values, to find the workloads of the ops that they call.
    If `fused` chooses among several ops, `op` is a tuple of them. A separate op that is among the `draws` is taken to
    be as fast as PyTorch's until it is tuned.
    """

    def __init__(
        self, op: Any, separate: Callable[..., Any], fused: Callable[..., Any] | None = None, draws: Sequence[Any] = ()
    ) -> None:
        ops = op if isinstance(op, tuple) and fused else (op,)
        if not (ops and all(hasattr(each, "definition") for each in ops) and callable(separate)):
            raise DefinitionError(f"FusedCall takes an op and a function, not {op!r} and {separate!r}")
        self._ops: list[Op] = [each.definition for each in ops]
        self._draws = [each.definition for each in draws]
        self._name = " or ".join(each.name for each in self._ops)
        self._separate, self._fused = separate, fused or op
        self._modes = [mode.read for name, mode in MODES.items() if any(name in each.modes for each in self._ops)]
        self._idle: dict[settings.Settings | None, bool] = {}
        self._shapes: dict[settings.Settings | None, set[tuple[Any, ...]] | None] = {}  # of winners; None allows any
        self._verdicts: dict[Hashable, _Verdict] = {}
        self._compiled: dict[str, tuple[_Question | _Shape | str | None, settings.Settings]] = {}  # by its answer
        self._number = len(_instances)
        _instances.append(self)
        dispatch.after_forgetting.append(self._forget)

    def is_idle(self, first: Any = None) -> bool:
        """Whether it is known that `serves` is false for any arguments, or for any with this as the op's `first`."""
        if is_dynamo_compiling():
            return not self._ask_for_graph() or (isinstance(first, Tensor) and not self._ask_for_graph(_FIRST, first))
        if (idle := self._idle.get(state.active)) is None:
            idle = self._find_if_idle()
        if idle or type(first) not in _PLAIN or first.is_nested:
            return idle
        if state.active not in self._shapes:
            self._find_shapes()
        return (shapes := self._shapes[state.active]) is not None and first.shape not in shapes

    def serves(self, *arguments: Any) -> bool:
        """Whether to make the fused call. While a recording is under way it never is, but its workloads are counted."""
        if is_dynamo_compiling():
            tensors = [each for each in arguments if isinstance(each, Tensor)]
            return len(tensors) > 0 and tracing.is_left_to_us(tensors) and self._ask_for_graph(*arguments)
        if self._idle.get(state.active):
            return False
        try:
            verdict = self._verdicts.get(key := self._key(arguments))
        except (RuntimeError, TypeError):  # a tensor with no strides or no address, or a value with no hash
            return False
        if verdict is None:
            if len(self._verdicts) >= dispatch.MOST_PLANS:
                self._verdicts.clear()
            verdict = self._verdicts[key] = self._decide(arguments, may_tune=True)
        if verdict.counters:
            verdict.note()
        return verdict.refusal is None

    def explain(self, *arguments: Any) -> str:
        """Why an eager call is fused or not. Nothing is built, tuned or run."""
        return self._decide(arguments, may_tune=False).refusal or "the fused call serves"

    def _ask_for_graph(self, *arguments: Any) -> bool:
        """With no arguments, whether it could serve any. Dynamo reads this, and guards on the answer."""
        if not tracing.is_left_to_us([]):
            return False
        name = torch_private.ask_while_tracing(_answer_for_graph, _answer_for_graph, (self._number, *arguments))
        return getattr(compiling.answers, state.active.label + name)  # type: ignore[union-attr]

    @torch_private.never_compiled
    def _find_if_idle(self) -> bool:
        if (active := settings.current()) not in self._idle:
            self._idle[active] = not any(map(self._has_hope, _KINDS))
        return self._idle[active]

    @torch_private.never_compiled
    def _find_shapes(self) -> set[tuple[Any, ...]] | None:
        active, winners = settings.current(), Winners(settings.current().cache_dir)
        if active not in self._shapes:
            is_fixed = _needs_winner() and not any(op.varies or op.dynamic for op in self._ops)
            found = (each for op in self._ops for each in winners.shapes(op.name, op.tensor_names[0]))
            self._shapes[active] = set(found) if is_fixed else None
        return self._shapes[active]

    def _key(self, arguments: Sequence[Any]) -> Hashable:
        key = [state.active or settings.current(), torch.get_num_threads(), torch.is_grad_enabled()]
        key.append(torch_private.dual._current_level)
        if torch_private.is_any_autocast_enabled():
            for kind in _KINDS:
                key.append(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))
        for read in self._modes:
            key.append(read())
        for x in arguments:
            if type(x) in _PLAIN:
                key.append((x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.data_ptr() % FULL_ALIGNMENT))
            else:
                key.append(type(x) if isinstance(x, Tensor) else (*x,) if type(x) is list else x)
        return (*key,)

    @torch_private.never_compiled
    def _decide(self, arguments: Sequence[Any], may_tune: bool) -> _Verdict:
        self._find_if_idle()
        if any(isinstance(each, Tensor) and type(each) not in _PLAIN for each in arguments):
            return _Verdict("a tensor is of a subclass")
        with watching.unwatched():
            return self._verdict(_Question.of(arguments, is_compiled=False), may_tune)

    def _has_hope(self, kind: str) -> bool:
        active, needs_winner = settings.current(), _needs_winner()
        names = [op.name for op in self._ops if op.templates_for(kind)]
        return any(not needs_winner or Winners(active.cache_dir).has_any(name, kind) for name in names)

    def _verdict(self, question: _Question | _Shape | str | None, may_tune: bool = False) -> _Verdict:
        if question is None:
            return _Verdict("it is idle" if self._find_if_idle() else None)
        if isinstance(question, _Shape):
            shapes = self._find_shapes()
            return _Verdict(None if shapes is None or question.sizes in shapes else "no winner has its shape")
        if isinstance(question, str):
            return _Verdict(question)
        if not self._has_hope(kind := question.place.type):
            return _Verdict(f"{self._name} has no winner for {kind}")
        try:
            device, fused = describe(question.place), question.calls_of(self._fused)
        except Exception as error:  # the separate calls will say what is wrong with the arguments, if anything is
            return _Verdict(f"the fused call raises {type(error).__name__}: {error}")
        if len(fused) != 1 or fused[0][0] not in self._ops:
            return _Verdict(f"the fused call must make one call of {self._name}, and call no other op")
        ((op, workload),) = fused
        if not (all(spec.numel for spec in workload.present.values()) and op.serving(workload, device)):
            return _Verdict(f"no {kind} template covers {summarise(workload)}")
        if folders := environment.recordings():
            counters = [misses.handler().counter(folders, *each, kind) for each in self._unseen(question, op, workload)]
            return _Verdict("a recording is under way", counters)
        return _Verdict(self._why_not(question, op, workload, may_tune))

    def _unseen(self, question: _Question, op: Op, workload: Workload) -> Calls:
        """The fused call and its backward pass, less the calls that the separate ones' backward pass will count."""
        seen: set[str] = set()
        with suppress(Exception):  # the separate calls are about to raise it themselves
            seen = {each.key for call in question.calls_of(self._separate) for _, each in backward_calls(*call)}
        return [call for call in _with_backward(op, workload) if call[1].key not in seen]

    def _why_not(self, question: _Question, fused_op: Op, fused: Workload, may_tune: bool) -> str | None:
        active, device = settings.current(), describe(question.place)

        def choose(op: Op, workload: Workload) -> Choice | None:
            for each in _with_backward(op, workload) if may_tune and active.on_miss == "tune" else ():
                with suppress(AutotuneError):
                    dispatch.prepare(*each, device)
            return compiling.choice_in_eager(op, workload, device, active)

        if (ours := choose(fused_op, fused)) is None:
            return f"no kernel is at hand for {summarise(fused)}"
        if not active.allow_torch:
            return None
        if ours.source != "exact" or ours.comparison is None:
            return ours.reason
        call = compiling.Call(fused_op, fused, device, question.place, active, varies=False)
        if question.is_compiled and (reason := compiling.why_torch(call)):
            return reason
        try:
            separate = question.calls_of(self._separate)
        except Exception as error:
            return f"the separate calls raise {type(error).__name__}: {error}"
        kernels = []
        for op, workload in separate:
            if (choice := choose(op, workload)) and choice.source == "torch":
                continue
            if choice and choice.comparison:
                kernels.append(choice.comparison)
            elif op not in self._draws:
                return f"{summarise(workload)} has no times to compare with; tune it too"
        return against_separate(ours.comparison, kernels).loss("the unfused code")

    def _answer(self, name: str) -> _Verdict:
        with watching.unwatched():
            verdict = self._verdict(self._compiled[name][0])
        setattr(compiling.answers, name, verdict.refusal is None)
        return verdict

    def _forget(self) -> None:
        self._idle.clear()
        self._shapes.clear()
        self._verdicts.clear()
        for name, (_, active) in list(self._compiled.items()):
            if active is settings.current():
                self._answer(name)
            else:
                delattr(compiling.answers, name)
                del self._compiled[name]


_instances: list[FusedCall] = []  # Dynamo can hand on only a constant, such as a place in this list


def _needs_winner() -> bool:
    active = settings.current()
    return active.allow_torch and active.on_miss != "tune" and not environment.recordings()


def _with_backward(op: Op, workload: Workload) -> Calls:
    return [(op, workload), *backward_calls(op, workload)]


def _answer_for_graph(function: Any, values: Sequence[Any]) -> str:
    """Sets one of the answers that graphs are guarded on, and gives its name, less the label of the settings."""
    torch_private.drop_guards(guards.needless)
    (number, *arguments), active = values, settings.current()
    with watching.unwatched():
        question: _Question | _Shape | str | None = None
        if arguments and isinstance(arguments[0], str) and arguments[0] == _FIRST:
            question = _Shape.of(arguments[1])
        elif arguments:
            question = _Question.of(arguments, is_compiled=True)
    call, name = _instances[number], digest([number, repr(question)])
    if active.label + name not in call._compiled or environment.recordings():
        call._compiled[active.label + name] = question, active
        call._answer(active.label + name).note()  # only now, since none of this runs with the graph
    return name
