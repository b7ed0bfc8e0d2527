"""The inputs that a workload is checked on, and the reference's results for them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations
from typing import Any

import torch

from ..core.device import Device
from ..core.errors import ArgumentError, DefinitionError, is_shortage, suggest
from ..core.space import Config
from ..core.workload import TensorSpec, Workload, middle_around, range_around
from ..definition.calling import call_by_name
from ..definition.op import Op, as_results
from . import integers
from .compare import Calibration, Error, nearest_tf32
from .given import AS_GIVEN, GIVEN, GivenTensors, Kept, keep_out_of_core_dumps
from .tensors import Allocation, aliases_of, allocate, overlaps

_RESIZINGS: dict[str, Callable[[str, int], int]] = {
    "larger": lambda _, size: size + 3,
    "doubled": lambda _, size: 2 * size + 1,
    "smaller": lambda _, size: size // 2 | 1,
}
BETWEEN = "between"
"""The case at an odd size in the middle of a range."""
_WITHIN: dict[str, Callable[[str, int], int]] = {
    "least": lambda _, size: range_around(size)[0],
    "greatest": lambda _, size: range_around(size)[1],
    BETWEEN: lambda _, size: middle_around(size),
}


def _doubled_if(chosen: str, name: str, size: int) -> int:
    return 2 * size + 1 if name == chosen else size


def _least_if(chosen: str, name: str, size: int) -> int:
    return range_around(size)[name != chosen]


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    """Magnitudes over several octaves, and exact zeros."""
    scales = 2 ** torch.empty_like(tensor).uniform_(-6, 1.5)  # on CUDA, exp2 is compiled at its first call
    return tensor.mul_(scales).masked_fill_(torch.rand_like(tensor) < 0.1, 0)


def _negative(tensor: torch.Tensor) -> torch.Tensor:
    """Shows a maximum that starts from zero, and padding that is counted as data."""
    return tensor.abs_().add_(0.25).neg_()


@dataclass(frozen=True)
class Recipe:
    """An optional one gives no case if the reference does not accept it."""

    name: str
    workload: Workload
    generator: Callable[..., Any] | None
    reshape_values: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
    is_optional: bool = False
    limits: Mapping[str, int | None] = field(default_factory=dict)  # of integer tensors; None is their whole range
    given: GivenTensors | None = None
    kept: Collection[str] = ()  # the tensors that have the given values


@dataclass(frozen=True)
class Case:
    op: Op
    recipe: Recipe
    values: dict[str, Any]
    expected: dict[str, torch.Tensor]

    @cached_property
    def calibrations(self) -> dict[str, Calibration]:
        """Made only when a kernel misses a default tolerance.

        There are none if the reference refuses wider floats, or draws random numbers, which would pass for rounding.
        """
        op, workload = self.op, self.recipe.workload
        device = self.values[next(iter(workload.present))].device
        for dtype in (torch.float64, torch.float32):
            with _unless_refused():
                state = _random_state(device)
                exact = _results(op, workload, self.values, dtype)
                if _random_state(device) != state:
                    return {}
                own = _results(op, workload, self.values, None) if op.reference_dtype else self.expected
                return {name: Calibration(exact[name], Error.of(own[name], exact[name])) for name in self.expected}
        return {}

    def as_with_tf32(self, name: str) -> Iterator[torch.Tensor]:
        """The result with two float32 arguments rounded to TF32, for each two that may be a product's operands."""
        workload = self.recipe.workload
        floats = [each for each, spec in workload.present.items() if spec.dtype == "float32"]
        for operands in combinations(floats, min(len(floats), 2)):
            rounded = {each: nearest_tf32(self.values[each]) for each in operands}
            with _unless_refused():
                yield _results(self.op, workload, self.values | rounded, self.op.reference_dtype)[name]


def _random_state(device: torch.device) -> list[Any]:
    return [torch.get_rng_state().tolist(), device.type == "cuda" and torch.cuda.get_rng_state(device).tolist()]


def recipes(
    op: Op, workload: Workload, timed: str | None, given: GivenTensors | None = None, kept: Kept = "none"
) -> list[Recipe]:
    """The first is the one that is timed."""
    if given is None:
        return _generated(op, workload, timed)
    own = Recipe(GIVEN, workload, None, given=given, kept=tuple(workload.present))
    if kept == "none" and op.cases is None:  # else its configs' tensors may differ in size, and must be drawn alike
        return [own, *_generated(op, workload, timed)]
    found = [replace(own, name=name) for name in AS_GIVEN]
    return found + (_with_other_floats(op, own) if kept != "all" else [])


def _with_other_floats(op: Op, own: Recipe) -> list[Recipe]:
    """The given floats may be all zeros, or all positive, and so hide a fault that the next call's would show."""
    dtypes = {name: spec.torch_dtype for name, spec in own.workload.present.items()}
    kept = [name for name, dtype in dtypes.items() if not (dtype.is_floating_point or dtype.is_complex)]
    drawn = replace(own, name="typical", kept=kept, is_optional=True)
    others = [
        drawn,
        replace(drawn, name="wide", reshape_values=_wide),
        replace(drawn, name="negative", reshape_values=_negative),
    ] * (len(kept) < len(dtypes))
    if (other := _with_other_scalars(op, own.workload, [float])) is not None:
        others.append(replace(drawn, name="other-scalar", workload=other))
    return others


def _generated(op: Op, workload: Workload, timed: str | None) -> list[Recipe]:
    generators: dict[str, Any] = dict(op.inputs) or {"typical": None}
    timed = timed or next(iter(generators))
    generator = generators[timed]
    names = sorted(generators, key=lambda name: name != timed)
    found = [Recipe(name, workload, generators[name], is_optional=name in op.compare_on) for name in names]
    found += [Recipe("wide", workload, generator, _wide), Recipe("negative", workload, generator, _negative)]
    if names := [name for name, spec in workload.present.items() if integers.is_integer(spec)]:
        found.append(Recipe("whole-range", workload, generator, is_optional=True, limits=dict.fromkeys(names)))
    if (other := _with_other_scalars(op, workload)) is not None:
        found.append(Recipe("other-scalar", other, generator, is_optional=True))
    return found + [Recipe(name, resized, generator) for name, resized in at_other_sizes(op, workload).items()]


def in_unit_interval(recipe: Recipe) -> Recipe:
    return replace(recipe, reshape_values=torch.Tensor.sigmoid_)


def _with_other_scalars(op: Op, workload: Workload, types: Collection[type] = (bool, int, float)) -> Workload | None:
    """A scalar is no part of a key, and a factor of 1 or an offset of 0 would hide a kernel that drops it."""
    others: dict[type, Callable[[Any], Any]] = {
        bool: lambda value: not value,
        int: lambda value: value - 1 if value > 1 else value + 1,
        float: lambda value: 0.75 * value + 0.0625,
    }
    changed = {name: others[type(value)](value) for name, value in workload.scalars.items() if type(value) in types}
    with suppress(ArgumentError):
        return op.workload_like(workload, op.facts(workload) | changed) if changed else None
    return None


def at_other_sizes(op: Op, workload: Workload) -> dict[str, Workload]:
    found: dict[str, Workload] = {}
    names = list(workload.dynamic_sizes)
    # Each also grows alone, or a first call that is square would be checked only on squares.
    alone = {f"{name}-doubled": partial(_doubled_if, name) for name in names if len(names) > 1}
    resizings = (_WITHIN if workload.is_ranged else {}) | _RESIZINGS | alone
    if workload.varies:  # each range has a check of its own
        resizings = _WITHIN | {f"{name}-least": partial(_least_if, name) for name in names if len(names) > 1}
    for name, resize in resizings.items() if names else ():
        with suppress(ArgumentError):  # the op may have its own rule for these sizes
            resized = op.workload_like(workload, op.facts(workload.resized(resize)))
            pairs = zip(resized.present.values(), workload.present.values(), strict=True)
            is_valid = not any(overlaps(new) and not overlaps(old) for new, old in pairs)  # a view keeps its strides
            if is_valid and all(resized.dynamic_sizes != each.dynamic_sizes for each in (workload, *found.values())):
                found[name] = resized
    return found


def serves(op: Op, config: Config, workload: Workload, device: Device) -> bool:
    """A config is checked at another size only if a call of that size could get it."""
    template = op.template_of(config, device.kind)
    return bool(template and template.generic) or op.accepts(config, workload, device, was_tuned=True)


def range_of(*workloads: Workload) -> dict[str, list[int]]:
    """The least and the greatest size of each dynamic dimension."""
    sizes = {name: [each.dynamic_sizes[name] for each in workloads] for name in workloads[0].dynamic_sizes}
    return {name: [min(values), max(values)] for name, values in sizes.items()}


def make_case(op: Op, recipe: Recipe, device: torch.device) -> Case | None:
    if recall := op.recorded.get(recipe.name):
        return Case(op, recipe, values := make_values(op, recipe, device), recall(values))
    if not recipe.is_optional:
        return _case(op, recipe, device)
    if recipe.limits:
        free = _free_integers(op, recipe, device)
        if not free:
            return None
        recipe = replace(recipe, limits=dict.fromkeys(free))
    if (case := _if_accepted(op, recipe, device)) or not recipe.limits:
        return case
    # Some are indices or sizes. Each gets the widest range that the reference accepts.
    sizes = sorted({size for spec in recipe.workload.present.values() for size in spec.shape if size > 1}, reverse=True)
    limits: dict[str, int | None] = {}
    for name in recipe.limits:
        for limit in (None, *sizes):
            if wider := _if_accepted(op, replace(recipe, limits={**limits, name: limit}), device):
                case, limits[name] = wider, limit
                break
    return case


def _free_integers(op: Op, recipe: Recipe, device: torch.device) -> list[str]:
    """Those that the generator leaves as they were drawn."""
    if recipe.generator is None:
        return list(recipe.limits)
    values = _drawn(op, recipe, device)
    before = {name: values[name].clone() for name in recipe.limits}
    replaced = call_by_name(recipe.generator, values) or {}
    return [name for name in before if name not in replaced and torch.equal(before[name], values[name])]


def _case(op: Op, recipe: Recipe, device: torch.device) -> Case:
    values = make_values(op, recipe, device)
    return Case(op, recipe, values, _results(op, recipe.workload, values, op.reference_dtype))


def _if_accepted(op: Op, recipe: Recipe, device: torch.device) -> Case | None:
    with _unless_refused():
        values = make_values(op, recipe, device)
        with integers.Refusing() if any(map(integers.is_integer, recipe.workload.present.values())) else nullcontext():
            expected = _results(op, recipe.workload, values, op.reference_dtype)
        # Where a result overflows, its value depends on the order of the arithmetic.
        floats = (each.float() for each in expected.values() if each.is_floating_point())
        may_mask = recipe.name in op.compare_on  # with -inf, which is then no overflow
        if all((each < torch.inf if may_mask else each.isfinite()).all() for each in floats):
            return Case(op, recipe, values, expected)
    return None


@contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_shortage(error):
            raise


def _seed(seed: int, device: torch.device) -> None:
    """Unlike `torch.manual_seed`, it leaves other devices alone, so a user's process can put back what it changes."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def _drawn(op: Op, recipe: Recipe, device: torch.device) -> dict[str, Any]:
    workload = recipe.workload
    _seed(sum(recipe.name.encode()), device)
    return op.facts(workload) | {
        name: _random(spec, workload, device, recipe) for name, spec in workload.present.items()
    }


def make_values(op: Op, recipe: Recipe, device: torch.device) -> dict[str, Any]:
    if recipe.given:
        return _given_values(op, recipe, recipe.given, device)
    workload, values = recipe.workload, _drawn(op, recipe, device)
    replaced = (call_by_name(recipe.generator, values) if recipe.generator else None) or {}
    for name, value in replaced.items():
        if name not in (*op.tensor_names, *op.scalars):
            raise DefinitionError(f"{op.name}: inputs gives {name!r}; {suggest(name, (*op.tensor_names, *op.scalars))}")
        if values[name] is not None:
            values[name] = value
    for name in [name for name in recipe.limits if name not in replaced]:
        values[name] = integers.below(recipe.limits[name], workload.present[name], device)
    for name, spec in workload.present.items():
        if values[name].numel() != spec.numel:
            raise DefinitionError(
                f"{op.name}: inputs gives {name} the shape {list(values[name].shape)}, not {list(spec.shape)}"
            )
        values[name] = Allocation(spec, device).holding(values[name].reshape(spec.shape)).tensor
    return {name: values[name] for name in op.names}


def _given_values(op: Op, recipe: Recipe, given: GivenTensors, device: torch.device) -> dict[str, Any]:
    keep_out_of_core_dumps()
    workload, values = recipe.workload, op.facts(recipe.workload)
    made = allocate(workload.present, given.aliases, device)
    for name in sorted(made, key=lambda name: name in recipe.kept):  # where two overlap, the given values stay
        _seed(zlib.crc32(f"{recipe.name} {name}".encode()), device)  # whatever the sizes of the others
        value = given.read(name) if name in recipe.kept else _random(workload.present[name], workload, device, recipe)
        values[name] = made[name].holding(value).tensor
    return {name: values[name] for name in op.names}


def _random(spec: TensorSpec, workload: Workload, device: torch.device, recipe: Recipe) -> torch.Tensor:
    dtype = spec.torch_dtype
    if dtype.is_complex:
        return torch.randn(spec.shape, dtype=dtype, device=device)
    if dtype == torch.float4_e2m1fn_x2:  # nothing can be cast to it, and all its bytes are finite
        return torch.randint(256, spec.shape, dtype=torch.uint8, device=device).view(dtype)
    if dtype.is_floating_point:
        drawn = torch.randn(spec.shape, dtype=dtype if spec.itemsize > 1 else torch.float16, device=device)
        return recipe.reshape_values(drawn).to(dtype)
    return integers.small(spec, workload, device)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """In benchmark mode, which the baselines need, cuDNN would first time each of its slow float64 kernels."""
    was_on, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_on


def _reference_copies(
    op: Op, workload: Workload, values: Mapping[str, Any], floats: torch.dtype | None
) -> dict[str, torch.Tensor]:
    """An update to one shows in those that share its memory. They can be widened only if they have one dtype."""
    tensors = {name: values[name] for name in workload.present}
    shared: dict[str, torch.Tensor] = {}
    dtypes = {name: floats if floats and each.is_floating_point() else each.dtype for name, each in tensors.items()}
    for group in (each for each in aliases_of(tensors) if each.keys() & op.mutated(workload)):
        if len({tensors[name].dtype for name in group}) > 1:
            dtypes |= {name: tensors[name].dtype for name in group}
        specs = {name: replace(workload.present[name], dtype=str(dtypes[name])) for name in group}
        offsets = {name: offset // tensors[name].itemsize * specs[name].itemsize for name, offset in group.items()}
        made = allocate(specs, [offsets], tensors[next(iter(group))].device)
        shared |= {name: each.holding(tensors[name]).tensor for name, each in made.items()}
    return {
        name: shared[name] if name in shared else each.to(dtypes[name], copy=True) for name, each in tensors.items()
    }


def _results(
    op: Op, workload: Workload, values: Mapping[str, Any], floats: torch.dtype | None
) -> dict[str, torch.Tensor]:
    """The reference's, with its float arguments in the dtype `floats` if that is given."""
    if not op.has_reference:
        return {}
    own = {**values, **_reference_copies(op, workload, values, floats)}
    if op.expect is not None:
        return op.expect(own)
    with _without_cudnn() if floats == torch.float64 else nullcontext():
        results = dict(zip(op.output_names, as_results(op.reference(**own)), strict=True))
    results.update({name: own[name] for name in op.mutated(workload)})
    own.clear()
    specs = {**workload.tensors, **op.output_specs(workload)}
    expected = {}
    for name, result in results.items():
        if (spec := specs[name]) is None:
            continue
        if result is None or tuple(result.shape) != spec.shape:
            raise DefinitionError(
                f"{op.name}: its reference does not give {name} the declared shape {list(spec.shape)}"
            )
        expected[name] = result.float() if result.dtype == torch.float64 and spec.itemsize <= 4 else result
    return expected
