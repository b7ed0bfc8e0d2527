"""The data that the kernels are checked on, and how close they must come.

Rounding the convolution moves its statistics by far more than a batch norm may err. So in training each half is judged
alone: the convolution against the reference's, and the rest against a batch norm of the kernel's own convolution.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ...batch_norm.activations import ACTIVATIONS
from ...batch_norm.checking import RTOL
from ...batch_norm.problem import AFFINE_FIELDS
from ...batch_norm.reference import affine
from ..geometry import Size, borders, pair

_OF_PRODUCTS = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}  # as for `conv2d` without TF32
_ATOL = RTOL["float32"]
_CHUNK = 2**24  # elements that are in float64 at once


def _typical(input: Tensor, weight: Tensor, tap: tuple[int, int]) -> None:
    """Each channel has a mean of its own."""
    input.add_(0.5)


def _offset(input: Tensor, weight: Tensor, tap: tuple[int, int]) -> None:
    """A mean of 1e4, with the smallest spread that the dtype can hold there. Every fourth channel is constant."""
    input[:, :: weight.shape[1]] = 100
    weight.mul_(max(1.0, 1e4 * torch.finfo(weight.dtype).eps))
    weight[::4], weight[:, 0] = 0, 0
    weight[(slice(None), 0, *tap)] = 100


def _outlier(input: Tensor, weight: Tensor, tap: tuple[int, int]) -> None:
    """In the first pixel, which a kernel may take for a pivot."""
    input[0, :: weight.shape[1], 0, 0] = 1e3
    weight[(slice(None), 0, *tap)] = 4


def _case(
    shape: Callable[[Tensor, Tensor, tuple[int, int]], None],
    input: Tensor,
    weight: Tensor,
    running_var: Tensor | None,
    padding: Size,
    dilation: Size,
) -> dict[str, Tensor]:
    """The operands fit TF32, whose rounding is for `conv2d`'s checks, and would hide here what they look for."""
    sides = zip(borders(padding, weight.shape, dilation), pair(dilation), weight.shape[2:], strict=False)
    row, column = (min(-(-side // spread), taps - 1) for side, spread, taps in sides)  # the first to miss the padding
    shape(input, weight.div_(weight[0].numel() ** 0.5), (row, column))
    variance = {} if running_var is None else {"running_var": running_var.abs() + 1}
    return {"input": input.half(), "weight": weight.half(), **variance}


INPUTS = {each.__name__.lstrip("_"): partial(_case, each) for each in (_typical, _offset, _outlier)}


def _require_close(name: str, actual: Tensor, expected: Tensor, rtol: float, atol: float) -> None:
    """As in any check, the expected value may overflow the result's dtype."""
    actual, rounded, expected = actual.to(expected.dtype), expected.to(actual.dtype), expected
    is_wrong = ~torch.isclose(actual, expected, rtol, atol, equal_nan=True) & (actual != rounded)
    if is_wrong.any():
        raise AssertionError(f"{name} has {actual[is_wrong][0]:.6g} in place of {expected[is_wrong][0]:.6g}")


def _require_product(name: str, actual: Tensor, expected: Tensor, is_tf32: bool) -> None:
    rtol = _OF_PRODUCTS[torch.float16 if is_tf32 and actual.dtype == torch.float32 else actual.dtype]
    size = float(expected.norm()) / expected.numel() ** 0.5
    _require_close(name, actual, expected, rtol, rtol * size + _ATOL)


def compare(
    applied: str | None,
    actual: Tensor | Sequence[Tensor],
    expected: Tensor | Sequence[Tensor],
    running_mean: Tensor | None,
    running_var: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> None:
    """`applied` is the activation of an op that has no argument for it."""
    (out, *others), (wanted, *rest) = ((each,) if isinstance(each, Tensor) else each for each in (actual, expected))
    if not training:
        _require_product("out", out, wanted, out.is_cuda)
        for each in zip(others, rest, strict=True):
            _require_close("affine", *each, _ATOL, _ATOL)
        return
    _require_product("convolved", others[0], rest[0], out.is_cuda)
    names = ["out", "convolved", "mean", "rstd", *["affine"] * bool(activation), "running_mean", "running_var"]
    results = dict(zip(names, (out, *others), strict=False))
    given = running_mean, running_var, norm_weight, norm_bias
    function = ACTIVATIONS[activation].function if activation else torch.relu if applied else lambda x: x
    step = max(_CHUNK // out[:, 0].numel(), 1)
    for first in range(0, out.shape[1], step):
        part = slice(first, first + step)
        mean, variance, weight, bias = (None if each is None else each[part].double().clone() for each in given)
        x = results["convolved"][:, part].double().contiguous()
        y, centre, rstd = torch.native_batch_norm(x, weight, bias, mean, variance, True, momentum, eps)
        exact = {"out": function(y if residual is None else y + residual[:, part]), "mean": centre, "rstd": rstd}
        exact |= {
            "affine": affine(weight, bias, centre, rstd, None, eps),
            "running_mean": mean,
            "running_var": variance,
        }
        for name in [name for name in results if name in exact]:
            result = results[name].view(-1, AFFINE_FIELDS) if name == "affine" else results[name]
            result, rtol = result[:, part] if name == "out" else result[part].flatten(), RTOL[str(result.dtype)[6:]]
            _require_close(name, result, exact[name], rtol, 0 if name == "rstd" else _ATOL)
