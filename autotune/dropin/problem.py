"""Makes an op and a workload of one call of a tuned kernel."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tilelang
import torch
from tilelang import tvm
from tilelang.autotuner.param import CompileArgs
from tilelang.engine.param import KernelParam
from tilelang.jit import JITImpl

from ..backends import BACKENDS
from ..backends.access import READ, WRITE
from ..backends.isolation import tilelang_at_work
from ..backends.structure import structure_of
from ..checking.given import AS_GIVEN, GIVEN, Snapshot
from ..checking.tensors import bits
from ..core.device import Device
from ..core.errors import ArgumentError, BuildError
from ..core.space import Config, config_key
from ..core.workload import TensorSpec, Workload, digest
from ..definition.comparison import Comparison
from ..definition.op import Op
from ..definition.options import normalised
from ..definition.reference import code_hash
from ..definition.template import Template
from ..runtime.decorator import op as declare_op
from . import judging, supply
from .arguments import PASS_CONFIGS, RESERVED, plain, stored_forms
from .signature import Declared, ShapeError, Shapes, Signature, free_name

_STAND_IN = "no_input"  # an op needs a tensor, and a kernel may only have outputs
_MOST_PROBES = 256
_DRAWN_ROUGHLY = ("typical", "negative", "other-scalar")  # a factor of 1 or 0 hides as much as zeros do
_DRAWN = (*_DRAWN_ROUGHLY, "wide")  # on a single draw, a wrong sum is near enough about once in fifty


@dataclass(frozen=True)
class Inputs:
    """Where the values to tune on come from, if they are not to be generated."""

    values: Sequence[Any] | Mapping[str, Any] | None = None  # in the order of the kernel's inputs, or by name
    supply_prog: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Problem:
    """A workload, and the values for it. There are several in a search where a knob decides a tensor's shape."""

    op: Op
    workload: Workload
    shapes: Shapes
    values: Mapping[str, Any] | None

    @cached_property
    def snapshot(self) -> Snapshot | None:
        return None if self.values is None else Snapshot(self.workload, self.values)


class KernelCall:
    """A kernel function with all its arguments but the knobs. It holds no tensors."""

    def __init__(
        self,
        function: Callable[..., Any],
        trace: Callable[[Config], Any],
        configs: Sequence[Config],
        statics: Mapping[str, Any],
        compiling: CompileArgs,
        profile: Any,
        device: Device,
    ) -> None:
        """`trace` gives the `prim_func` of some knobs. `profile` has the fields of TileLang's `ProfileArgs`."""
        name = re.sub(r"\W+", "_", getattr(function, "__name__", "kernel"), flags=re.ASCII).strip("_")
        self.name = name if name.isidentifier() else f"kernel_{name}"
        self.origin = str(Path(getattr(getattr(function, "__code__", None), "co_filename", name)).resolve())
        self.compiling, self.profile, self.device = compiling, profile, device
        self._trace, self._statics, self._originals = trace, statics, list(configs)
        self.configs = stored_forms(configs)
        self._places = {config_key(each): place for place, each in reversed([*enumerate(self.configs)])}
        self._by_knobs = {config_key(_knobs(each)): place for place, each in enumerate(self.configs)}
        self._knob_names = {name for each in self.configs for name in _knobs(each)}
        # The search starts from the function's own defaults, if they are among the configs.
        usual = {name: plain(each.default) for name, each in inspect.signature(function).parameters.items()}
        self._usual = next((each for each in self.configs if all(usual.get(k) == v for k, v in each.items())), None)
        self.described: Mapping[str, Any] = {}  # for the lines that repeat its failures
        self._drawn: tuple[str, ...] = ()  # the cases of random floats, beside given ones
        self._is_rough = False  # whether only a gross error counts on those
        self._unreferenced: list[str] = []
        self._checks = code_hash(profile.ref_prog, profile.manual_check_prog)
        self.has_reference = profile.ref_prog is not None and not profile.skip_check

    def index_of(self, config: Config) -> int:
        return self._places[config_key(config)]

    def original(self, config: Config) -> Config:
        return dict(self._originals[self.index_of(config)])

    def admit(self, knobs: Mapping[str, Any], base: Config) -> Config:
        """The config with these knobs, and the others of `base`. A listed one, even as stored, is taken whole."""
        if knobs and (key := config_key({name: plain(value) for name, value in knobs.items()})) in self._places:
            listed = self.configs[self._places[key]]
            if all(value in (listed[name], self.original(listed)[name]) for name, value in knobs.items()):
                return listed
        self._originals.append(self.original(base) | dict(knobs))
        self.configs.append(config := stored_forms(self._originals)[-1])
        for places, name in ((self._places, config), (self._by_knobs, _knobs(config))):
            places.setdefault(config_key(name), len(self.configs) - 1)
        return config

    def prim_func(self, config: Config) -> Any:
        with tilelang_at_work(), BACKENDS[self.device.kind].context(self.device).target:
            return self._traced(config)

    def _traced(self, config: Config) -> Any:
        made = self._trace(_knobs(self._originals[self._by_knobs[config_key(_knobs(config))]]))
        if not isinstance(made, tvm.tirx.PrimFunc):
            raise ArgumentError(f"{self.name} must return a prim_func, not {type(made).__name__}")
        return made

    def traces_like(self, other: KernelCall, configs: Iterable[Config]) -> bool:
        """Whether the arguments in which they differ leave the programs of these configs as they are."""
        with suppress(BuildError):
            return self.configs == other.configs and all(
                len({structure_of(call.prim_func(each)).hash for call in (self, other)}) == 1 for each in configs
            )
        return False

    def _signature_of(self, function: Any) -> Signature:
        return Signature.of(self.name, function, self.compiling.out_idx, {*RESERVED, *self._knob_names})

    def declared_by(self, config: Config) -> Declared:
        return self._signature_of(self.prim_func(config)).declared

    def open(self, inputs: Inputs) -> Problem:
        """Reads the parameters from the first config that can be traced and that suits the inputs."""
        failures: dict[bool, Exception] = {}  # the first of those that traced, and of those that did not
        samples, met = _with_each_value(self.configs), set[str]()
        for place, config in enumerate([*samples, *self.configs[:_MOST_PROBES]]):
            if place == len(samples) and len(met) == 1:  # no knob changes a shape
                break
            try:
                function = self.prim_func(config)
            except BuildError as error:
                failures.setdefault(False, error.__cause__ if isinstance(error.__cause__, Exception) else error)
                continue
            self.signature, self.probed = self._signature_of(function), config
            met.add(digest(self.signature.declared))
            options = [plain(self.compiling.pass_configs), self.compiling.compile_flags, self.signature.outputs]
            # Kernels often share a name and their shapes, and differ in what a closure or a global holds.
            checked = [self.has_reference, bool(self.profile.skip_check), inputs.values is inputs.supply_prog]
            self._variant = digest([structure_of(function).hash, self.configs, options, checked])
            try:
                problem = self.problem(self.signature.declared, inputs, config)
            except ShapeError as error:  # a knob may decide that shape
                failures.setdefault(True, error)
                continue
            if self.has_reference and not self.signature.outputs and not self.expected(problem):
                self.has_reference = False  # it is only there to be timed
            # A reference's tolerance is meant for its author's values, unless those are only a warm-up's.
            self._is_rough = self.has_reference and not any(self._constants(problem.values))
            self._drawn = _DRAWN_ROUGHLY if self._is_rough else _DRAWN
            return self._problem(problem.shapes, problem.values, self._drawn)
        raise failures.get(True) or failures[False]

    def only_to_build(self) -> Problem:
        """It needs no values and no device, and its tensors' sizes mean nothing."""
        for config in self.configs[:_MOST_PROBES]:
            with suppress(BuildError):
                self.signature, self.probed = self._signature_of(self.prim_func(config)), config
                break
        else:
            self.prim_func(self.configs[0])  # raises
        declared, self._variant = self.signature.declared, ""
        specs = {each["slot"]: TensorSpec((1,), each["dtype"]) for each in declared if "shape" in each}
        return self._problem(Shapes(specs, {each["slot"]: 0 for each in declared if "shape" not in each}, {}), None, ())

    def _constants(self, values: Mapping[str, Any] | None) -> Iterator[bool]:
        """For each float input, whether it is all zeros or the like. It may be only for timing, or for a warm-up."""
        read = (name for name in self.signature.tensors if self.signature.access[name] == READ)
        tensors = [values[name] for name in read] if values else []
        floats = (bits(each.detach()) for each in tensors if each.is_floating_point() and each.numel() > 1)
        return (bool(each.min() == each.max()) for each in floats)

    def problem(self, declared: Declared, inputs: Inputs, config: Config) -> Problem:
        """For a config that has these parameters."""
        given = inputs.values
        if given is None and inputs.supply_prog is not None:
            given = inputs.supply_prog(self._kernel_params(self.prim_func(config)))
            if not isinstance(given, list | tuple):
                raise ArgumentError(f"supply_prog must give a list of the inputs, not {type(given).__name__}")
        if isinstance(given, Mapping):
            given = [given.get(name) for name in self.signature.inputs]
        values = None if given is None else self.signature.named(given)
        shapes = self.signature.shapes(declared, values)
        if values is not None:
            absent = (name for name in (*self.signature.tensors, _STAND_IN) if values.get(name) is None)
            specs = self._tensors(shapes)
            values |= shapes.scalars | {name: specs[name].empty("cpu").zero_() for name in absent if name in specs}
        return self._problem(shapes, values, self._drawn)

    def _kernel_params(self, function: Any) -> list[KernelParam]:
        slots = self.signature.access
        return [
            each for each, slot in zip(kernel_params(function), slots, strict=True) if slot in self.signature.inputs
        ]

    def _tensors(self, shapes: Shapes) -> dict[str, TensorSpec]:
        return {name: shapes.specs[name] for name in self.signature.tensors} or {_STAND_IN: TensorSpec((1,), "int32")}

    def _problem(self, shapes: Shapes, values: Mapping[str, Any] | None, drawn: Sequence[str]) -> Problem:
        tensors, statics = self._tensors(shapes), dict[str, Any]()
        for name, value in self._statics.items():
            statics[free_name(name, {*RESERVED, *self.signature.access, *self._knob_names, *statics})] = plain(value)
        op = self._op(shapes, tensors)
        if values is not None:
            as_given = AS_GIVEN if self.has_reference else (GIVEN,)  # a vote meets both poisons on each case
            op.cases = (*as_given, *drawn)
            # A later input may well be a constant, such as a bias or a first state.
            op.has_blank_values = next(self._constants(values), False) and not self.profile.skip_check
            rough = drawn if self._is_rough else ()
        else:
            kind = self.profile.supply_type.name
            other = ("supplied-again", kind) if self.has_reference else ("small", "Auto")
            cases = ((supply.FIRST, kind), other, (supply.BELOW_ZERO, kind))
            op.inputs = {case: partial(supply.generate, how, case, self.signature.written) for case, how in cases}
            op.cases = tuple(op.inputs)
            rough = op.cases[1 if self.has_reference and kind in supply.CONSTANT else 2 :]
        rtol, atol, ratio = map(float, (self.profile.rtol, self.profile.atol, self.profile.max_mismatched_ratio))
        op.unreferenced, between_configs = self._unreferenced, partial(judging.by_numbers, rtol, atol, ratio, False)
        op.compare_unreferenced = partial(judging.roughly, between_configs, ratio)
        op.compare_on = dict.fromkeys(rough, partial(judging.roughly, op.compare, ratio))
        return Problem(op, Workload(self.name, tensors, statics, shapes.scalars, {}, self._variant), shapes, values)

    def _op(self, shapes: Shapes, tensors: Mapping[str, TensorSpec]) -> Op:
        """It is in no registry, where it would hide a built-in op of its name."""
        signature, profile, specs = self.signature, self.profile, shapes.specs

        def kernel(**facts: Any) -> Any:
            return signature.trimmed(self._traced({name: facts[name] for name in facts.keys() & self._knob_names}))

        template = Template(
            kernel,
            name=self.name,
            space=self.configs,
            default=self._usual or self.probed,
            arguments=[each["slot"] for each in signature.declared],
            layouts=_giving(specs),
            device=self.device.kind,
            pass_configs=self.compiling.pass_configs or {},
            compile_flags=self.compiling.compile_flags or (),
        )
        reference = profile.ref_prog and partial(judging.call_in_order, profile.ref_prog, signature.inputs)
        options = {name: each.default for name, each in inspect.signature(declare_op).parameters.items()} | {
            "name": self.name,
            "scalars": list(shapes.scalars),
            "mutates": [*signature.written, *signature.unused],
            "outputs": {name: _giving(specs[name]) for name in signature.outputs},
            "tolerance": (float(profile.rtol), float(profile.atol)),
            "has_reference": self.has_reference,
            "baseline": reference,
            "cost": (0, 0),  # a kernel need not read all of its tensors, so its time has no known floor
        }
        kinds = dict.fromkeys(tensors, torch.Tensor) | {name: type(each) for name, each in shapes.scalars.items()}
        options = normalised(declare_op, options) | {"compare": self._comparison()}
        op = Op(_described(self.name, kinds, self._checks), [template], ("", 0), options)
        op.origin, op.needs_majority, op.call = self.origin, not profile.skip_check, self.described
        op.expect = reference and partial(judging.expect, reference, signature.outputs, signature.written)
        return op

    def _comparison(self) -> Comparison:
        profile = self.profile
        if profile.manual_check_prog and not profile.skip_check:
            return partial(judging.by_hand, profile.manual_check_prog, self.signature.outputs or self.signature.written)
        rtol, atol, ratio = map(float, (profile.rtol, profile.atol, profile.max_mismatched_ratio))
        return partial(judging.by_numbers, rtol, atol, ratio, self.has_reference)

    def kind_of(self, shapes: Shapes) -> str:
        """Equal for configs that solve one problem. A tensor that is written and read again may be a workspace."""
        access, outputs = self.signature.access, self.signature.outputs
        results = [name for name in shapes.specs if name in outputs or access[name] == WRITE]
        spare = {*self.signature.written, *self.signature.unused}.difference(results) if results else set()
        return digest({name: spec for name, spec in shapes.specs.items() if name not in spare})

    def values_of(self, problem: Problem) -> dict[str, Any]:
        """Copies, on the device."""
        place = self.device.torch
        values = problem.values or supply.draw(self.profile.supply_type.name, supply.FIRST, place, problem.workload)
        present = problem.workload.present
        copies = {name: spec.empty(place).copy_(values[name].detach()) for name, spec in present.items()}
        return copies | problem.shapes.scalars

    def expected(self, problem: Problem) -> dict[str, torch.Tensor]:
        """Runs `ref_prog` in this process, so that its author gets its own errors, and before any search."""
        assert problem.op.expect is not None
        with torch.no_grad():
            expected = problem.op.expect(self.values_of(problem))
        if self.signature.outputs and not expected:
            raise ArgumentError("ref_prog gives only None, so it checks nothing")
        for name, result in expected.items() if not self.profile.manual_check_prog else ():
            if result.shape != (shape := problem.shapes.specs[name].shape):
                raise ArgumentError(f"ref_prog gives {name} the shape {list(result.shape)}, not {list(shape)}")
        return expected

    def consult_reference(self, problem: Problem) -> None:
        """Finds the results that `ref_prog` leaves out, for this problem and all later ones."""
        given = self.expected(problem)
        self._unreferenced = problem.op.unreferenced = [name for name in self.signature.results if name not in given]

    def with_recorded_reference(self, problem: Problem) -> Problem:
        """For a `ref_prog` that cannot run in a worker, as one that calls another TileLang kernel cannot."""
        op = copy.copy(problem.op)
        op.expect, vars(op)["baseline"] = None, None
        if self.has_reference:
            op.recorded = judging.record(problem.op, problem.workload, problem.snapshot, self.device.torch)
            op.cases, op.expect = tuple(op.recorded), next(iter(op.recorded.values()))
        return replace(problem, op=op)


def kernel_params(function: Any) -> list[KernelParam]:
    buffers = function.buffer_map
    return [
        KernelParam.from_buffer(buffers[each]) if each in buffers else KernelParam.from_var(each)
        for each in function.params
    ]


def compile_args(jit: JITImpl) -> CompileArgs:
    return CompileArgs(
        out_idx=jit.out_idx,
        execution_backend=jit.execution_backend or tilelang.env.get_default_execution_backend(),
        target=tilelang.env.get_default_target() if jit.target is None else jit.target,
        target_host=jit.target_host,
        pass_configs=jit.pass_configs,
        compile_flags=jit.compile_flags,
    )


def _knobs(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != PASS_CONFIGS}


def _with_each_value(configs: Sequence[Config]) -> list[Config]:
    """The first config, and each later one that has a value of a knob for the first time."""
    firsts: dict[str, int] = {}
    for place, config in enumerate(configs):
        for name, value in config.items():
            firsts.setdefault(config_key({name: value}), place)
    return [configs[place] for place in sorted({0, *firsts.values()})]


def _giving(value: Any) -> Callable[[], Any]:
    return lambda: value


def _described(name: str, kinds: Mapping[str, type], checks: str) -> Callable[..., Any]:
    """The op's function, which only has a signature. Its code names the user's checks, and so keys the proofs."""

    def function(**values: Any) -> str:
        return checks

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(each, kind, annotation=annotation) for each, annotation in kinds.items()]
    function.__name__, vars(function)["__signature__"] = name, inspect.Signature(parameters)
    return function
