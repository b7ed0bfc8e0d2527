"""One or two linear layers of one input, and the pointwise formula that follows them. No TileLang here.

An op may call its tensors anything. `FusedProduct.plain` gives a workload the names that the other files go by.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from autotune import ArgumentError, Device, Template, TensorSpec, Workload

from ..pieces.sizes import FLOATS
from ..pieces.varying import with_numbers
from ..pointwise.formula.steps import Formula
from ..pointwise.problem import Problem as Pointwise
from . import arguments, problem, reference
from .problem import first_product, output_of

Layouts = Callable[[Workload], dict[str, TensorSpec]]


class Factor(NamedTuple):
    """The names of a layer's tensors, and of its result: in the formula, and as an output where that is saved."""

    weight: str
    bias: str | None
    product: str


@dataclass(frozen=True)
class FusedProduct:
    input: str
    factors: tuple[Factor, ...]
    formula: Formula  # of `out`
    activation: str | None = None  # if the formula is this of the first product, times the second, plus an operand

    @property
    def operands(self) -> list[str]:
        """The formula's other tensors."""
        return [name for name in self.formula.tensors if all(name != each.product for each in self.factors)]

    @property
    def added(self) -> list[str]:
        """All that an epilogue reads beside its sums."""
        return [*(each.bias for each in self.factors if each.bias), *self.operands]

    def plain(self, workload: Workload) -> Workload:
        """With an `input`, a `weight` and perhaps an `up_weight`. Any operand that has rows is its `residual`."""
        weights = zip(("weight", "up_weight"), (each.weight for each in self.factors), strict=False)
        names = {"input": self.input, **dict(weights)}
        if tall := [name for name in self.operands if _has_rows(workload, name)]:
            names["residual"] = tall[0]
        tensors = {plain: workload.tensors[own] for plain, own in names.items()}
        dynamic = {plain: workload.dynamic[own] for plain, own in names.items() if own in workload.dynamic}
        return replace(workload, op="fused", tensors=tensors, dynamic=dynamic)

    def product(self, workload: Workload) -> TensorSpec:
        return output_of(first_product(self.plain(workload)))

    def pointwise(self, workload: Workload) -> Pointwise:
        """What follows the products, as `autotune.fuse` would see it."""
        sized = with_numbers(workload)
        specs = {**sized.present, **{each.product: self.product(sized) for each in self.factors}}
        return Pointwise(self.formula, {name: specs[name] for name in self.formula.tensors})

    def out(self, workload: Workload) -> TensorSpec:
        """The saved products are like it, since a kernel's outputs share a dtype."""
        return TensorSpec(self.product(workload).shape, self.pointwise(workload).dtypes["out"])

    def outputs(self, workload: Workload) -> dict[str, TensorSpec]:
        saved = [each.product for each in self.factors] if workload.statics.get("saves", True) else []
        return dict.fromkeys(["out", *saved], self.out(workload))

    def strides(self, workload: Workload, name: str) -> tuple[int, int]:
        """Of a bias or an operand that is laid out, along the result's rows and columns."""
        width = (1, *workload[name].shape)[-1]
        return width * _has_rows(workload, name), int(width > 1)

    def validate(self, workload: Workload) -> None:
        weight = workload[self.factors[0].weight]
        if weight.ndim != 2:
            raise ArgumentError(f"{self.factors[0].weight} must be a matrix, but has the shape {list(weight.shape)}")
        arguments.validate(first_product(self.plain(workload)))
        shapes = {each.weight: weight.shape for each in self.factors}
        shapes |= {each.bias: weight.shape[:1] for each in self.factors if each.bias}
        for name, shape in shapes.items():
            if ((spec := workload[name]).shape, spec.dtype) != (shape, weight.dtype):
                raise ArgumentError(f"{name} must be {weight.dtype}{list(shape)}, not {spec.dtype}{list(spec.shape)}")
        out = self.product(workload).shape
        for name in self.operands:
            shape = workload[name].shape
            if len(shape) > len(out) or any(a not in (1, b) for a, b in zip(shape[::-1], out[::-1], strict=False)):
                raise ArgumentError(f"{name} of shape {list(shape)} cannot be expanded to the product's {list(out)}")

    def is_supported(self, workload: Workload) -> bool:
        """Operands reach the formula as float32, which would round an integer."""
        are_floats = all(workload[name].dtype in (*FLOATS, "bool") for name in self.operands)
        return are_floats and self.pointwise(workload).is_supported and self.out(workload).dtype in FLOATS

    def layouts(self, of_product: Layouts, workload: Workload) -> dict[str, TensorSpec]:
        """The weights share one. An operand is contiguous, and has all of the rows or just one."""
        wanted, out = of_product(first_product(self.plain(workload))), self.product(workload).shape
        found = {each.weight: wanted.get("weight", workload[self.factors[0].weight]) for each in self.factors}
        for name in self.added:
            spec = workload[name]
            is_partial = 1 < math.prod(spec.shape[:-1]) < math.prod(out[:-1])
            found[name] = TensorSpec((*out[:-1], spec.shape[-1]), spec.dtype) if is_partial else spec.packed()
        return found | ({self.input: wanted["input"]} if "input" in wanted else {})

    def varied(self, workload: Workload) -> Workload | None:
        if (first := problem.varied(first_product(self.plain(workload)))) is None:
            return None
        tensors, dynamic = {self.input: first["input"]}, {self.input: first.dynamic["input"]}
        for name in self.operands:
            spec = workload[name]
            if spec.ndim and spec.shape[:-1] == workload[self.input].shape[:-1] and not spec.strides:
                tensors[name] = replace(spec, shape=(first["input"].shape[0], spec.shape[-1]))
                dynamic[name] = {0: "rows"}
            elif _has_rows(workload, name) or spec.ndim > 2:
                return None
        return replace(workload, tensors={**workload.tensors, **tensors}, dynamic=dynamic)

    def cost(self, workload: Workload) -> tuple[int, int]:
        moved = sum(spec.nbytes for spec in (*workload.present.values(), *self.outputs(workload).values()))
        return moved, 2 * len(self.factors) * workload[self.input].shape[-1] * self.product(workload).numel


FusedOf = Callable[[Workload], FusedProduct]


def _has_rows(workload: Workload, name: str) -> bool:
    return name in workload.dynamic or math.prod(workload[name].shape[:-1]) > 1


def fused_template(fused_of: FusedOf, template: Template, of_product: Layouts) -> Template:
    """`template`, whose rules then see the workload in plain names. Its kernel also gets `fused`."""
    rules: Any = template
    kept: tuple[Workload, Workload] | None = None  # a search asks about each config of one workload in turn

    def plain(workload: Workload) -> Workload:
        nonlocal kept
        if (last := kept) is None or last[0] is not workload:
            last = kept = workload, fused_of(workload).plain(workload)
        return last[1]

    def is_covered(workload: Workload, device: Device) -> bool:
        return fused_of(workload).is_supported(workload) and rules.covers(plain(workload), device)

    return replace(
        template,
        params=lambda workload: {"fused": fused_of(workload)},
        covers=is_covered,
        valid=lambda workload, device, **knobs: rules.valid(plain(workload), device, **knobs),
        default=lambda workload, device: rules.default(plain(workload), device),
        layouts=lambda workload: fused_of(workload).layouts(of_product, workload),
    )


def op_options(fused_of: FusedOf, *products: str) -> dict[str, Any]:
    """For `autotune.op`. `products` are the outputs that follow `out`."""
    return {
        "modes": ["tf32"],
        "outputs": {name: partial(_output, fused_of, name) for name in ("out", *products)},
        "zeros_if_empty": True,
        "autocast": "lower",
        "validate": lambda workload: fused_of(workload).validate(workload),
        "varies": lambda workload: fused_of(workload).varied(workload),
        "reference_dtype": torch.float64,
        "tolerance": reference.tolerance,
        "torch_if_untuned": True,
        "pure_backward": True,
        "cost": lambda workload: fused_of(workload).cost(workload),
    }


def _output(fused_of: FusedOf, name: str, workload: Workload) -> TensorSpec | None:
    return fused_of(workload).outputs(workload).get(name)
