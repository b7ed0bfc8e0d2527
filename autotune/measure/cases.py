"""The inputs that a workload is checked on, and the reference's results for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ..definition.calling import call_by_name
from ..definition.op import Op, as_results
from ..errors import ArgumentError, DefinitionError, suggest
from ..workload import TensorSpec, Workload
from .tensors import Allocation


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    """Magnitudes over several octaves, and exact zeros."""
    return tensor.mul_(torch.empty_like(tensor).uniform_(-6, 1.5).exp2_()).masked_fill_(
        torch.rand_like(tensor) < 0.1, 0
    )


def _negative(tensor: torch.Tensor) -> torch.Tensor:
    """Shows a maximum that starts from zero, and padding that is counted as data."""
    return tensor.abs_().add_(0.25).neg_()


@dataclass(frozen=True)
class Recipe:
    name: str
    workload: Workload
    generator: Callable[..., Any] | None
    reshape_values: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    values: dict[str, Any]
    expected: dict[str, torch.Tensor]


def recipes(op: Op, workload: Workload, timed: str | None) -> list[Recipe]:
    """The first is the one that is timed."""
    generators: dict[str, Any] = dict(op.inputs) or {"typical": None}
    timed = timed or next(iter(generators))
    found = [Recipe(name, workload, generators[name]) for name in sorted(generators, key=lambda name: name != timed)]
    found += [
        Recipe("wide", workload, generators[timed], _wide),
        Recipe("negative", workload, generators[timed], _negative),
    ]
    if op.dynamic and all(spec.strides is None for spec in workload.present.values()):
        for name, resize in (("larger", lambda _, size: size + 3), ("smaller", lambda _, size: size // 2 | 1)):
            try:
                resized = op.workload(op.facts(workload.resized(resize)))
            except ArgumentError:  # the op has its own rule for these sizes
                continue
            found.append(Recipe(name, resized, generators[timed]))
    return found


def make_case(op: Op, recipe: Recipe, device: torch.device) -> Case:
    values = make_values(op, recipe, device)
    return Case(recipe, values, _expected(op, recipe.workload, values))


def make_values(op: Op, recipe: Recipe, device: torch.device) -> dict[str, Any]:
    workload = recipe.workload
    torch.manual_seed(sum(recipe.name.encode()))
    values = op.facts(workload)
    for name, spec in workload.present.items():
        values[name] = _random(spec, workload, device, recipe)
    replaced = call_by_name(recipe.generator, values) if recipe.generator else None
    for name, value in (replaced or {}).items():
        if name not in (*op.tensor_names, *op.scalars):
            raise DefinitionError(f"{op.name}: inputs gives {name!r}; {suggest(name, (*op.tensor_names, *op.scalars))}")
        if values[name] is not None:
            values[name] = value
    for name, spec in workload.present.items():
        if values[name].numel() != spec.numel:
            raise DefinitionError(
                f"{op.name}: inputs gives {name} the shape {list(values[name].shape)}, not {list(spec.shape)}"
            )
        values[name] = Allocation(spec, device).holding(values[name].reshape(spec.shape)).tensor
    return {name: values[name] for name in op.names}


def _random(spec: TensorSpec, workload: Workload, device: torch.device, recipe: Recipe) -> torch.Tensor:
    dtype = spec.torch_dtype
    if dtype.is_complex:
        return torch.randn(spec.shape, dtype=dtype, device=device)
    if dtype.is_floating_point:
        drawn = torch.randn(spec.shape, dtype=dtype if spec.itemsize > 1 else torch.float16, device=device)
        return recipe.reshape_values(drawn).to(dtype)
    # Integers are often indices, so they stay below every dimension of the tensors that they might index.
    sizes = [size for other in workload.present.values() if other.torch_dtype.is_floating_point for size in other.shape]
    return torch.randint(2 if dtype is torch.bool else max(min([100, *sizes]), 1), spec.shape, device=device).to(dtype)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """In benchmark mode, which the baselines need, cuDNN would first time each of its slow float64 kernels."""
    was_on, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_on


def _expected(op: Op, workload: Workload, values: dict[str, Any]) -> dict[str, torch.Tensor]:
    own = dict(values)
    for name in workload.present:
        precise = op.reference_dtype if values[name].is_floating_point() else None
        own[name] = values[name].to(precise or values[name].dtype, copy=True)
    with _without_cudnn() if op.reference_dtype == torch.float64 else nullcontext():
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
