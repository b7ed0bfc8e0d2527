"""Makes tensors with a workload's exact strides, alignment and aliasing, between guard bands if asked."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ..core.workload import FULL_ALIGNMENT, TensorSpec

GUARD_BYTES = 16384
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Aliases = Sequence[Mapping[str, int]]
"""Each group of tensors that lie in one stretch of memory, with their offsets in bytes from an aligned address."""


class Allocation:
    """With a `poison` byte, the tensor and a band on each side are filled with it."""

    def __init__(self, spec: TensorSpec, device: torch.device, poison: int | None = None) -> None:
        self.poison = poison
        guard = 0 if poison is None else GUARD_BYTES
        self._start = guard + spec.align % FULL_ALIGNMENT
        self._end = self._start + _span(spec)
        self._bytes = torch.empty(self._end + guard, dtype=torch.uint8, device=device)
        if poison is not None:
            self._bytes.fill_(poison)
        self.tensor = self._view(spec, self._start)

    def _view(self, spec: TensorSpec, start: int) -> torch.Tensor:
        return torch.empty(0, dtype=spec.torch_dtype, device=self._bytes.device).set_(
            self._bytes.untyped_storage(), start // spec.itemsize, spec.shape, spec.element_strides
        )

    def part(self, spec: TensorSpec, offset: int) -> Allocation:
        """A tensor inside this one, between the same guard bands."""
        part = copy.copy(self)
        part.tensor = self._view(spec, self._start + offset)
        return part

    def holding(self, values: torch.Tensor) -> Allocation:
        index = unexpanded(self.tensor)
        self.tensor[index].copy_(values[index])
        return self

    def holds(self, values: torch.Tensor, written: Iterable[Allocation] = ()) -> bool:
        """Bit for bit, apart from the elements that it shares with those that may have been `written`."""
        if not (others := [each.tensor for each in written if each._bytes is self._bytes]):
            return torch.equal(bits(self.tensor), bits(values))
        marks = torch.zeros_like(self._bytes)
        for other in others:
            _bytes_of(other, marks).fill_(1)
        return bool(((bits(self.tensor) == bits(values)) | _bytes_of(self.tensor, marks).bool().any(-1)).all())

    def overrun(self) -> torch.Tensor:
        """Whether a guard band has been written, as a tensor: reading it would wait for the device."""
        return torch.cat([self._bytes[: self._start], self._bytes[self._end :]]).ne(self.poison or 0).any()


def _span(spec: TensorSpec) -> int:
    """Bytes from its first element to the end of its last."""
    return spec.extent * spec.itemsize if spec.numel else 0


def _bytes_of(tensor: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
    """The bytes of `block` that lie where each element does in the tensor's own storage."""
    size = tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    return block.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)


def unexpanded(tensor: torch.Tensor) -> tuple[slice, ...]:
    """An index that keeps one element of each expanded dimension, which has one place in memory."""
    return tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())


def aliases_of(tensors: Mapping[str, torch.Tensor]) -> Aliases:
    groups: list[dict[str, int]] = []
    base = end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        if tensor.numel():
            if (address := tensor.data_ptr()) >= end:
                base = address - address % FULL_ALIGNMENT
                groups.append({})
            groups[-1][name] = address - base
            end = max(end, address + _span(TensorSpec.of(tensor)))
    return sorted((group for group in groups if len(group) > 1), key=sorted)


def allocate(
    specs: Mapping[str, TensorSpec], aliases: Aliases, device: torch.device, poison: int | None = None
) -> dict[str, Allocation]:
    shared: dict[str, Allocation] = {}
    for group in aliases:
        size = max(offset + _span(specs[name]) for name, offset in group.items())
        block = Allocation(TensorSpec((size,), "uint8"), device, poison)
        shared |= {name: block.part(specs[name], offset) for name, offset in group.items()}
    return {name: shared.get(name) or Allocation(spec, device, poison) for name, spec in specs.items()}


def copies(
    specs: Mapping[str, TensorSpec], values: Mapping[str, Any], device: torch.device, poison: int | None = None
) -> dict[str, Allocation]:
    """Of the values that `specs` names. They share memory where those do."""
    made = allocate(specs, aliases_of({name: values[name] for name in specs}), device, poison)
    return {name: allocation.holding(values[name]) for name, allocation in made.items()}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view in which NaN equals itself."""
    return tensor.view(_INTEGERS[tensor.itemsize]) if tensor.itemsize in _INTEGERS else tensor


def overlaps(spec: TensorSpec) -> bool:
    """Whether two elements may share a place, other than along an expanded dimension."""
    extent = 1
    for stride, size in sorted(zip(spec.element_strides, spec.shape, strict=True)):
        if size > 1 and 0 < stride < extent:
            return True
        extent += (size - 1) * stride
    return False
