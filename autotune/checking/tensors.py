"""Makes tensors with a workload's exact strides and alignment, between guard bands if asked."""

from __future__ import annotations

import torch

from ..core.workload import FULL_ALIGNMENT, TensorSpec

GUARD_BYTES = 16384
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Allocation:
    """With a `poison` byte, the tensor and a band on each side are filled with it."""

    def __init__(self, spec: TensorSpec, device: torch.device, poison: int | None = None) -> None:
        self.poison = poison
        guard = 0 if poison is None else GUARD_BYTES
        span = 1 + sum((size - 1) * stride for size, stride in zip(spec.shape, spec.element_strides, strict=True))
        self._start = guard + spec.align % FULL_ALIGNMENT
        self._end = self._start + (span if spec.numel else 0) * spec.itemsize
        self._bytes = torch.empty(self._end + guard, dtype=torch.uint8, device=device)
        if poison is not None:
            self._bytes.fill_(poison)
        self.tensor = torch.empty(0, dtype=spec.torch_dtype, device=device).set_(
            self._bytes.untyped_storage(), self._start // spec.itemsize, spec.shape, spec.element_strides
        )

    def holding(self, values: torch.Tensor) -> Allocation:
        # An expanded dimension has one place in memory.
        index = tuple(slice(1) if stride == 0 else slice(None) for stride in self.tensor.stride())
        self.tensor[index].copy_(values[index])
        return self

    def overrun(self) -> torch.Tensor:
        """Whether a guard band has been written, as a tensor: reading it would wait for the device."""
        return torch.cat([self._bytes[: self._start], self._bytes[self._end :]]).ne(self.poison or 0).any()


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
