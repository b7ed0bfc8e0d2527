"""Integer inputs. Packed weights need their dtype's whole range, and an index must stay within what it indexes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..core.workload import TensorSpec, Workload

_INDEX_NAMES = {"index", "indices", "target", "offsets", "sorter", "lengths"}
_LARGEST_COUNT = 1 << 16


def is_integer(spec: TensorSpec) -> bool:
    return spec.dtype.startswith(("int", "uint"))


def small(spec: TensorSpec, workload: Workload, device: torch.device) -> torch.Tensor:
    """Below every dimension of the tensors that they might index."""
    sizes = [size for other in workload.present.values() if other.torch_dtype.is_floating_point for size in other.shape]
    return below(2 if spec.dtype == "bool" else max(min([100, *sizes]), 1), spec, device)


def below(limit: int | None, spec: TensorSpec, device: torch.device) -> torch.Tensor:
    if limit is None:
        return _whole_range(spec, device)
    most = torch.iinfo(spec.torch_dtype).max + 1 if is_integer(spec) else limit
    return torch.randint(min(limit, most), spec.shape, device=device).to(spec.torch_dtype)


def _whole_range(spec: TensorSpec, device: torch.device) -> torch.Tensor:
    """Every bit is random. A quarter are then shifted down, since a wide dtype would never give a small number."""
    signed = getattr(torch, f"int{8 * spec.itemsize}")
    drawn = torch.randint(256, (spec.nbytes,), dtype=torch.uint8, device=device).view(signed)
    shifts = torch.randint_like(drawn, 32 * min(spec.itemsize, 4) - 1) if spec.itemsize > 1 else torch.zeros_like(drawn)
    drawn >>= shifts.masked_fill_(shifts >= 8 * spec.itemsize, 0)
    return drawn.view(spec.torch_dtype).reshape(spec.shape)


class Refusing(TorchDispatchMode):
    """Under it, a reference that cannot take its values raises: it neither asserts on a card nor fills the memory."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = dict(zip((each.name for each in function._schema.arguments), args, strict=False)) | (kwargs or {})
        integers = {name: [each for each in _items(value) if _holds_integers(each)] for name, value in named.items()}
        if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(function.tags):
            counts = (each for name, tensors in integers.items() for each in tensors if name not in _INDEX_NAMES)
            if function.overloadpacket not in _ANY_VALUES and any(
                each.double().abs().max() > _LARGEST_COUNT for each in counts
            ):
                raise OverflowError("the reference takes these integers for sizes")
        has_indices = any(each.is_cuda for name in _INDEX_NAMES & integers.keys() for each in integers[name])
        if has_indices or (function.overloadpacket in _ASSERTING and args[0].is_cuda):
            # A CPU raises, where a card would assert and lose its context.
            function(*map(_on_cpu, args), **{name: _on_cpu(value) for name, value in (kwargs or {}).items()})
        return function(*args, **(kwargs or {}))


_ANY_VALUES = (torch.ops.aten.index, torch.ops.aten.masked_select, torch.ops.aten.nonzero, torch.ops.aten._unique2)
_ASSERTING = (torch.ops.aten.binary_cross_entropy, torch.ops.aten.multinomial, torch.ops.aten._assert_async)


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _on_cpu(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_on_cpu, value))
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _holds_integers(value: Any) -> bool:
    is_tensor = isinstance(value, torch.Tensor) and value.numel() > 0
    return is_tensor and not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
