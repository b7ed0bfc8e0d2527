"""PyTorch's rules for a convolution's sizes and layout. Real calls use them, so Dynamo must be able to read them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor

Size: TypeAlias = int | Sequence[int]
"""A stride or a dilation: one number for both dimensions, or one for each."""
Padding: TypeAlias = int | Sequence[int] | str
"""Likewise, or `"same"`, `"valid"` or all four borders."""
Pair = tuple[int, int]
Borders = tuple[int, int, int, int]
"""The padding at the top, left, bottom and right."""


def pair(value: Size) -> Pair:
    return (value[0], value[-1]) if isinstance(value, Sequence) else (value, value)


def borders(padding: Padding, weight_size: Sequence[int], dilation: Size) -> Borders:
    if padding == "same":
        rows, columns = (spread * (taps - 1) for spread, taps in zip(pair(dilation), weight_size[2:], strict=True))
        return rows // 2, columns // 2, rows - rows // 2, columns - columns // 2
    if isinstance(padding, list | tuple) and len(padding) == 4:
        return padding[0], padding[1], padding[2], padding[3]
    return 2 * pair(0 if padding == "valid" else padding)  # type: ignore[arg-type]


def as_numbers(padding: Padding, weight_size: Sequence[int], dilation: Size) -> tuple[int, ...]:
    """A pair, or all four borders where `"same"` makes them uneven."""
    sides = borders(padding, weight_size, dilation)
    return sides[:2] if sides[:2] == sides[2:] else sides


def out_size(
    input_size: Sequence[int], weight_size: Sequence[int], stride: Size, padding: Padding, dilation: Size
) -> Pair:
    sides = borders(padding, weight_size, dilation)

    def along(axis: int) -> int:
        span = pair(dilation)[axis] * (weight_size[2 + axis] - 1) + 1
        return (sides[axis] + input_size[2 + axis] + sides[2 + axis] - span) // pair(stride)[axis] + 1

    return along(0), along(1)


def suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """As PyTorch decides it: strides must grow from the channels outwards, those of dimensions of size 1 too."""
    batch, channel, row, column = strides
    return (
        0 < channel * shape[1] <= column
        and column * shape[3] <= row
        and channel < row * shape[2] <= batch
        and 0 not in shape
    )


def either_suggests_channels_last(first: Tensor, second: Tensor) -> bool:
    return suggests_channels_last(first.shape, first.stride()) or suggests_channels_last(second.shape, second.stride())
