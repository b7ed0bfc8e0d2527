"""Whether a result is near enough to the reference's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..definition.tolerance import Tolerance
from .tensors import bits

_CHUNK = 1 << 26  # elements compared at once, to bound the temporaries
_MOST_TIES = 1 / 16  # twice what a float8 result has if it is computed in bfloat16; truncation gives 1/2
# How many times PyTorch's own error a kernel's may be: on average, and at worst. Partial sums that are kept in float16
# give 3 to 4 on average, and a sum of a thousand terms in float16 gives 20.
_MEAN_FACTOR, _WORST_FACTOR = 8, 4
_GROSS = 0.05  # of the result. Past that, a kernel must be no worse than PyTorch.


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(each.reshape(-1).split(_CHUNK) for each in tensors), strict=True)


def root_mean_square(tensor: Tensor) -> float:
    wide = tensor.dtype if tensor.itemsize > 4 or tensor.is_complex() else torch.float32
    squares = sum(each.to(wide).abs().nan_to_num(0, 0, 0).double().square().sum() for (each,) in _chunks(tensor))
    return (float(squares) / tensor.numel()) ** 0.5


def compare(actual: Tensor, expected: Tensor, tolerance: Tolerance, share: float = 0.0) -> str | None:
    """How `actual` misses `expected` in more than a `share` of its elements, or None.

    NaN must meet NaN, and an infinity its like.
    """
    if expected.numel() == 0:
        return None
    if actual.dtype == torch.bool:  # a poisoned byte would read as True
        actual, expected = bits(actual), expected.to(torch.uint8)
    exact = not any(tolerance) and not expected.is_floating_point()
    wide = expected.dtype if exact or expected.is_complex() or expected.dtype == torch.float64 else torch.float32
    if not (exact or expected.is_floating_point() or expected.is_complex()):
        wide = torch.float64  # float32 would round large integers
    atol = tolerance.atol + (tolerance.scaled and tolerance.scaled * root_mean_square(expected))
    count, example = 0, ""
    for index, (got, wanted) in enumerate(_chunks(actual, expected)):
        # Rounding the reference to the result's dtype may overflow, or flush to zero; the kernel may do the same.
        wrong = got.to(wide) != wanted.to(got.dtype).to(wide)
        if not exact:
            wrong &= ~torch.isclose(got.to(wide), wanted.to(wide), tolerance.rtol, atol, equal_nan=True)
        if wrong.any():
            first = int(wrong.to(torch.uint8).argmax())
            example = (
                example
                or f"element {index * _CHUNK + first} is {got[first].item():.6g}, not {wanted[first].item():.6g}"
            )
            count += int(wrong.sum())
    return f"{count} of {expected.numel()} elements; {example}" if count > share * expected.numel() else None


def nearest_tf32(tensor: Tensor) -> Tensor:
    """Of float32 values, which lose their last 13 bits."""
    rounded = ((tensor.view(torch.int32) + (1 << 12)) >> 13 << 13).view(torch.float32)
    return rounded.where(tensor.isfinite(), tensor)


def too_many_steps(actual: Tensor, expected: Tensor) -> str | None:
    """A float8 result may be a step from the reference's only near a tie, and those are rare."""
    count = sum(int((_error(got, wanted.to(got.dtype)) > 0).sum()) for got, wanted in _chunks(actual, expected))
    is_rare = count <= 1 + _MOST_TIES * expected.numel()
    return None if is_rare else f"{count} of {expected.numel()} elements are rounded another way, too many for ties"


def _error(got: Tensor, exact: Tensor) -> Tensor:
    """Zero where either is not finite, which `compare` judges."""
    wide = torch.complex128 if exact.is_complex() else torch.float64
    return (got.to(wide) - exact.to(wide)).abs().nan_to_num(0, 0, 0)


@dataclass(frozen=True)
class Error:
    mean: float  # the root mean square
    worst: float
    count: int

    @classmethod
    def of(cls, result: Tensor, exact: Tensor) -> Error:
        squares, worst, count = 0.0, 0.0, 0
        for error in (_error(*pair) for pair in _chunks(result, exact)):
            squares, count = squares + float(error.square().sum()), count + int(error.count_nonzero())
            worst = max(worst, float(error.max()))
        return cls((squares / exact.numel()) ** 0.5, worst, count)


@dataclass(frozen=True)
class Calibration:
    """A result of the reference in float64, and how far from it PyTorch comes in the workload's own dtypes."""

    exact: Tensor
    torch_error: Error

    def admits(self, actual: Tensor, tolerance: Tolerance) -> bool:
        """Whether a kernel's error is of the order of PyTorch's own."""
        ours, theirs = Error.of(actual, self.exact), self.torch_error
        if not (actual.is_floating_point() or actual.is_complex()):  # rounded to an integer: ties may go either way
            return ours.worst <= min(theirs.worst, 1) and ours.count <= _MEAN_FACTOR * theirs.count
        # A reference that rounds its result itself shows no error, though it has that of one rounding.
        size = root_mean_square(self.exact)
        rounding = torch.finfo(actual.dtype).eps / 4 * size
        if ours.mean > max(min(_MEAN_FACTOR * max(theirs.mean, rounding), _GROSS * size), theirs.mean):
            return False
        return compare(actual, self.exact, tolerance._replace(atol=_WORST_FACTOR * max(theirs.worst, rounding))) is None
