"""An op: its arguments, results and templates, and what follows from them for one workload."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol

import torch

from ..core.device import Device
from ..core.errors import ArgumentError, DefinitionError, suggest
from ..core.space import Config, Space
from ..core.workload import TensorSpec, Workload
from . import modes
from .calling import call_by_name, evaluate, parameters_of
from .comparison import without_values
from .families import BUILT_IN
from .signature import Argument, count_results, read_arguments
from .template import Overrides, Template

STRATEGY = "strategy"
P = ParamSpec("P")


class OpFunction(Protocol[P]):
    """What `@autotune.op` gives: a function with the reference's parameters."""

    __name__: str
    __wrapped__: Callable[P, Any]  # the reference
    definition: Op
    tuning: Callable[P, Any]  # the same op, which tunes a workload that has no winner whatever `on_miss` says
    nowait: Callable[P, Any]  # the same op, for layers: PyTorch serves while its kernel is built in the background
    tune: Callable[..., Any]  # tunes a call on its own tensors
    with_config: Callable[..., Callable[P, Any]]  # from knobs, the same op with that config

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class Op:
    """Each option of `autotune.op` is an attribute, in its normalised form. runtime/decorator.py declares them."""

    name: str
    inputs: Mapping[str, Callable[..., Any]]  # an existing kernel's `supply_prog` may fill it later
    function: OpFunction[...]  # what users call; `autotune.op` sets it
    # An op that stands for a call of `tilelang.autotune` sets these.
    cases: Collection[str] | None = None  # the only ones that it is checked on
    expect: Callable[[dict[str, Any]], dict[str, torch.Tensor]] | None = None  # gives the results in any shapes
    recorded: Mapping[str, Callable[[dict[str, Any]], dict[str, torch.Tensor]]] = {}  # by case, in place of `expect`
    compare_on: Mapping[str, Callable[..., str | None]] = {}  # by case, in place of `compare`
    unreferenced: Collection[str] = ()  # the results that `expect` leaves out, and that are put to the vote
    compare_unreferenced: Callable[..., str | None] | None = None
    has_blank_values = False  # so that a check on the given ones alone would show nothing
    needs_majority = True  # to have a winner with no reference
    call: Mapping[str, Any] | None = None  # how to make it again, which its winner keeps

    @property
    def is_voted_on(self) -> bool:
        return not self.has_reference or bool(self.unreferenced)

    if TYPE_CHECKING:

        def __getattr__(self, option: str) -> Any: ...

    def __init__(
        self,
        reference: Callable[..., Any],
        templates: Sequence[Template],
        defined_in: tuple[str, int],
        options: Mapping[str, Any],
    ) -> None:
        vars(self).update(options)
        self.reference, self.templates = reference, templates
        self.defined_in = defined_in  # the module, and the line of its top level that makes the op
        self.arguments: tuple[Argument, ...] = read_arguments(self.reference, self.scalars)
        self.names = tuple(argument.name for argument in self.arguments)
        self.tensor_names = tuple(argument.name for argument in self.arguments if argument.kind == "tensor")
        count = count_results(self.reference)
        self._name_outputs(_numbered(count) if self.outputs is None else tuple(self.outputs))
        # Without an annotation, only a run of the reference tells how many results it has.
        is_annotated = inspect.signature(self.reference).return_annotation is not inspect.Signature.empty
        self.counts_outputs_late = self.outputs is None and not is_annotated
        self.on_new_outputs: Callable[[], None] = lambda: None
        self._check_declaration()
        if not self.has_reference:
            self.reference = without_values(self.name, reference)
        module = self.defined_in[0]
        file = getattr(sys.modules.get(module), "__file__", None)
        # Whose op it is. Two projects may use one name, and neither may replace or prune the other's winners.
        self.origin = BUILT_IN if module.partition(".")[0] == BUILT_IN else str(Path(file or module).resolve())

    def __repr__(self) -> str:
        return f"<Op {self.name}>"

    def _name_outputs(self, names: tuple[str, ...]) -> None:
        self.output_names = names
        self.public_names = tuple(name for name in names if name not in self.hidden)

    def _check_declaration(self) -> None:
        if not self.templates or not all(isinstance(template, Template) for template in self.templates):
            raise DefinitionError(
                f"{self.name}: give one or more autotune.Template(...), as in @autotune.op(Template(f))"
            )
        named: list[tuple[str, Any, Sequence[str]]] = [
            ("scalars", self.scalars, self.names),
            ("mutates", self.mutates, self.tensor_names),
            ("mutates", filter(None, self.mutates.values()), self.names),
            ("constants", self.constants, self.tensor_names),
            *(("packs", each.packs, self.tensor_names) for each in self.templates),
            ("dynamic", self.dynamic, self.tensor_names),
            ("varies", () if callable(self.varies) else self.varies or (), self.tensor_names),
            ("autocast", [self.autocast], ("reference", "keep", "lower", "float32")),
            ("uncast", self.uncast, self.tensor_names),
            ("hidden", self.hidden, self.output_names),
            ("modes", self.modes, tuple(modes.MODES)),
            *(("zeroed", each.zeroed, (*self.output_names, *each.scratch)) for each in self.templates),
        ]
        for option, names, known in named:
            for name in names:
                if name not in known:
                    raise DefinitionError(f"{self.name}: {option} names {name!r}; {suggest(name, known)}")
        if clash := set(self.mutates) & {*self.constants, *(name for each in self.templates for name in each.packs)}:
            raise DefinitionError(f"{self.name}: it mutates {clash.pop()}, which so can be neither packed nor constant")
        if self.varies and "varies" in set(self.names) - set(self.tensor_names):
            raise DefinitionError(f"{self.name}: an op that declares varies= cannot have an argument of that name")
        if self.dynamic and self.varies:
            raise DefinitionError(f"{self.name}: give dynamic= or varies=, not both")
        if clash := set(self.output_names) & set(self.names):
            raise DefinitionError(f"{self.name}: {clash.pop()!r} names both an argument and an output")
        for kind in ("cuda", "cpu"):
            names = [template.name for template in self.templates_for(kind)]
            if len(set(names)) < len(names):
                raise DefinitionError(f"{self.name}: two {kind} templates share a name; set name= on one")

    @cached_property
    def signature(self) -> inspect.Signature:
        """What callers see: the reference's parameters, and those that only `route` takes."""
        own = inspect.signature(self.reference)
        extra = [each for each in parameters_of(self.route) if each.name not in self.names] if self.route else []
        if needy := [each.name for each in extra if each.default is each.empty]:
            raise DefinitionError(f"{self.name}: route asks for {needy[0]!r}, which is no argument and has no default")
        return own.replace(parameters=sorted([*own.parameters.values(), *extra], key=lambda each: each.kind))

    def workload(self, values: Mapping[str, Any]) -> Workload:
        """The workload of a call, given each argument's value, with a `TensorSpec` for each tensor."""
        groups: dict[str, dict[str, Any]] = {"tensor": {}, "static": {}, "scalar": {}}
        for argument in self.arguments:
            value = values[argument.name]
            if argument.kind != "tensor":
                value = argument.normalise(value)
            elif not isinstance(value, TensorSpec) and not (value is None and argument.optional):
                raise ArgumentError(f"{self.name}: {argument.name} must be a tensor, not {type(value).__name__}")
            groups[argument.kind][argument.name] = value
        dtypes = {spec.dtype for spec in groups["tensor"].values() if spec is not None}
        for name in self.modes:
            mode = modes.MODES[name]
            matters = not mode.dtypes or not dtypes.isdisjoint(mode.dtypes)
            groups["static"][name] = matters and bool(values.get(name, mode.read()))
        workload = Workload(self.name, groups["tensor"], groups["static"], groups["scalar"], self.dynamic, self.variant)
        self._check_dynamic_sizes(workload)
        if self.validate is not None:
            call_by_name(self.validate, self.facts(workload))
        if self.canonical is not None:
            return replace(workload, statics=groups["static"] | call_by_name(self.canonical, self.facts(workload)))
        return workload

    def varied(self, workload: Workload) -> Workload | None:
        """What serves the call if its sizes vary: a workload that stands for their whole range."""
        if not self.varies or workload.dynamic or any(spec.numel == 0 for spec in workload.present.values()):
            return None
        if not callable(self.varies):
            varied = replace(workload, dynamic=self.varies)
        elif (varied := call_by_name(self.varies, self.facts(workload))) is None:
            return None
        for name, own in workload.tensors.items():
            if _memory(own) != _memory(varied.tensors.get(name)):
                raise DefinitionError(f"{self.name}: varies must give {name} as a view of the same memory")
        try:
            self._check_dynamic_sizes(varied)
        except ArgumentError:  # one of them is broadcast, say
            return None
        return replace(varied, varies=True, is_ranged=True) if varied.dynamic_sizes else None

    def workload_like(self, other: Workload, values: Mapping[str, Any]) -> Workload:
        """`other` with new values. It raises `ArgumentError` unless the same kernels can serve both."""
        workload = self.workload(values)
        if not other.varies:
            return workload
        if (varied := self.varied(workload)) is None or varied.key != other.key:
            raise ArgumentError(f"{self.name}: these arguments belong to another workload")
        return varied

    def _check_dynamic_sizes(self, workload: Workload) -> None:
        sizes: dict[str, int] = {}

        def agree(name: str, size: int) -> int:
            if sizes.setdefault(name, size) != size:
                raise ArgumentError(f"{self.name}: the dimension {name} is both {sizes[name]} and {size}")
            return size

        workload.resized(agree)

    def facts(self, workload: Workload) -> dict[str, Any]:
        return {**workload.tensors, **workload.statics, **workload.scalars, "workload": workload}

    def plainest(self, workload: Workload) -> Workload:
        """The same for equal workloads. Each still has its own key, program and winner."""
        return (self.same_as and call_by_name(self.same_as, self.facts(workload))) or workload

    def mutated(self, workload: Workload) -> tuple[str, ...]:
        return tuple(
            name
            for name, condition in self.mutates.items()
            if workload.tensors[name] is not None and (condition is None or workload.statics[condition])
        )

    def output_specs(self, workload: Workload) -> dict[str, TensorSpec | None]:
        """Every output, in order; None for one that this workload does not have."""
        facts = self.facts(workload)
        if isinstance(self.outputs, Mapping):
            return {name: call_by_name(describe, facts) for name, describe in self.outputs.items()}
        meta = {name: spec.empty("meta") for name, spec in workload.present.items()}
        try:
            results = as_results(self.reference(**{name: meta.get(name, facts[name]) for name in self.names}))
        except NotImplementedError as error:
            raise DefinitionError(
                f"{self.name}: its reference needs values to run, so declare outputs= ({error})"
            ) from None
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise ArgumentError(f"{self.name}: its reference rejects these arguments: {error}") from None
        if self.counts_outputs_late:
            self.counts_outputs_late = False
            if len(results) != len(self.output_names):
                self._name_outputs(_numbered(len(results)))
                self.on_new_outputs()
        if len(results) != len(self.output_names):
            raise DefinitionError(f"{self.name} returns {len(results)} tensors; name them with outputs=(...)")
        # empty_like drops the gaps and overlaps of a view, and keeps the order of its dimensions.
        specs = (None if result is None else TensorSpec.of(torch.empty_like(result)) for result in results)
        return dict(zip(self.output_names, specs, strict=True))

    def traffic(self, workload: Workload) -> tuple[float, float, float]:
        """The bytes that must move, the flops, and the bytes that the plain algorithm moves."""
        if self.cost is not None:
            size, flops, *algorithmic = evaluate(self.cost, self.facts(workload))
            return size, flops, algorithmic[0] if algorithmic else size
        specs = (*workload.present.values(), *self.output_specs(workload).values())
        size = sum(spec.nbytes for spec in specs if spec is not None)
        return size, 0, size

    def run_torch(self, values: Mapping[str, Any]) -> tuple[torch.Tensor | None, ...]:
        """The public outputs, from PyTorch."""
        if self.baseline is not None:
            return as_results(self.baseline(**values))
        results = zip(self.output_names, as_results(self.reference(**values)), strict=True)
        return tuple(result for name, result in results if name not in self.hidden)

    def templates_for(self, kind: str) -> list[Template]:
        return [template for template in self.templates if template.device in (None, kind)]

    def template_of(self, config: Config, kind: str) -> Template | None:
        templates = self.templates_for(kind)
        if STRATEGY not in config:
            return templates[0] if templates else None
        return next((template for template in templates if template.name == config[STRATEGY]), None)

    def _label(self, template: Template, kind: str) -> Config:
        return {STRATEGY: template.name} if len(self.templates_for(kind)) > 1 else {}

    def serving(self, workload: Workload, device: Device, generic: bool = False) -> list[Template]:
        """The templates that cover a workload: those that are searched, or else the generic ones."""
        return [each for each in self.templates if bool(each.generic) == generic and each.serves(workload, device)]

    def space(self, workload: Workload, device: Device, overrides: Overrides | None = None) -> Space:
        knobs = dict(overrides or {})
        wanted = knobs.pop(STRATEGY, None)
        return Space(
            [
                template.branch(workload, device, knobs, self._label(template, device.kind))
                for template in self.serving(workload, device)
                if wanted is None or template.name in wanted
            ]
        )

    def default_configs(self, workload: Workload, device: Device, generic: bool = False) -> Iterator[Config]:
        """One from each template that offers one."""
        for template in self.serving(workload, device, generic):
            if (config := template.default_config(workload, device, self._label(template, device.kind))) is not None:
                yield config

    def guesses(self, workload: Workload, device: Device) -> Iterator[Config]:
        """The templates take turns."""
        templates = self.serving(workload, device)
        lists = [each.guessed_configs(workload, device, self._label(each, device.kind)) for each in templates]
        return (config for turn in zip_longest(*lists) for config in turn if config is not None)

    def default_config(self, workload: Workload, device: Device) -> Config | None:
        """None if no template covers the workload."""
        config = next(self.default_configs(workload, device), None)
        return next(iter(self.space(workload, device)), None) if config is None else config

    def accepts(self, config: Config, workload: Workload, device: Device, was_tuned: bool = False) -> bool:
        template = self.template_of(config, device.kind)
        if template is None or template.generic or not template.serves(workload, device):
            return False
        return template.accepts(config, workload, device, self._label(template, device.kind), was_tuned)


def _memory(spec: TensorSpec | None) -> object:
    return spec and (spec.dtype, spec.align, spec.extent)


def _numbered(count: int) -> tuple[str, ...]:
    return ("out",) if count == 1 else tuple(f"out{index}" for index in range(count))


def as_results(returned: Any) -> tuple[torch.Tensor | None, ...]:
    return () if returned is None else (returned,) if isinstance(returned, torch.Tensor) else tuple(returned)
