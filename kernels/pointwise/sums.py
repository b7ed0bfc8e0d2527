"""The ops that take a gradient back to an input that was broadcast or scaled."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import autotune

from ..passes import PASS_CONFIGS
from ..spaces import space_file
from . import checking, sum_geometry, templates
from .formula import Formula
from .values import Value

_product = templates.always(Formula.of({"out": Value("tensor", "input") * Value("scalar", "other", "float32")}))


def _scaled_back(grad_out: Tensor, other: float) -> dict[str, Tensor]:
    return {"input": mul_scalar(grad_out, other)}


@autotune.op(
    *templates.templates(_product),
    scalars=["other"],
    autocast="keep",
    inputs={"typical": lambda: {}, "awkward": checking.awkward_inputs},
    backward=_scaled_back,
    **templates.options(_product),
)
def mul_scalar(input: Tensor, other: float = 2.0) -> Tensor:
    """A tensor times a number."""
    return input * float(other)


def _template(device: str, kernel: str, **options: Any) -> autotune.Template:
    return autotune.Template(
        f"{__package__}.{device}_sums:{kernel}",
        device=device,
        space=space_file("pointwise"),
        covers=sum_geometry.covers,
        strided=True,
        pass_configs=PASS_CONFIGS[device],
        **options,
    )


def _validate(input: autotune.TensorSpec, shape: tuple[int, ...]) -> None:
    pairs = zip(reversed(shape), reversed(input.shape), strict=False)
    if len(shape) > input.ndim or any(own not in (1, full) for own, full in pairs):
        raise autotune.ArgumentError(f"the shape {list(shape)} does not broadcast to input's {list(input.shape)}")


def _spread_back(grad_out: Tensor, scale: float, shapes: Any) -> dict[str, Tensor]:
    return {"input": (grad_out if scale == 1 else mul_scalar(grad_out, scale)).expand(shapes["input"])}


def _torch_sum(input: Tensor, shape: tuple[int, ...], scale: float) -> Tensor:
    total = input.sum_to_size(shape)
    return total if scale == 1 and total is not input else total * scale


@autotune.op(
    _template("cuda", "teams", valid=sum_geometry.cuda_valid, default=sum_geometry.cuda_default, scratch=["partials"]),
    _template("cpu", "sums", valid=sum_geometry.cpu_valid, default=sum_geometry.cpu_default),
    scalars=["scale"],
    outputs={"out": lambda input, shape: autotune.TensorSpec(shape, input.dtype)},
    zeros_if_empty=True,
    autocast="keep",
    validate=_validate,
    reference_dtype=torch.float64,
    inputs={"typical": lambda: {}, "scaled": lambda: {"scale": -0.5}},
    baseline=_torch_sum,
    backward=_spread_back,
    cost=lambda input, shape: (input.nbytes + autotune.TensorSpec(shape, input.dtype).nbytes, input.numel),
)
def sum_to_shape(input: Tensor, shape: tuple[int, ...], scale: float = 1.0) -> Tensor:
    """`scale` times the sum over the dimensions along which `shape` would be broadcast to the input's."""
    return input.sum_to_size(shape) * scale


def reduced(gradient: Tensor, shape: Sequence[int], scale: float = 1.0) -> Tensor:
    """The gradient of an input of this shape, from that of its broadcast copy."""
    if gradient.shape != shape:
        if gradient.numel() != torch.Size(shape).numel():
            return sum_to_shape(gradient, tuple(shape), float(scale))
        gradient = gradient.view(shape)
    return gradient if scale == 1 else mul_scalar(gradient, float(scale))
