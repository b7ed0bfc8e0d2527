"""Brings indices into the forms whose sizes are no part of a key: dense, and of one or two dimensions."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autotune import ArgumentError


def needs_flattening(input: object) -> bool:
    return isinstance(input, Tensor) and not input.is_nested and (input.ndim not in (1, 2) or not input.is_contiguous())


def flattened(input: Tensor) -> Tensor:
    return input.contiguous() if input.ndim == 2 else input.contiguous().view(-1)


def tidied_bags(
    input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None, include_last_offset: bool
) -> dict[str, Any]:
    """Those of these arguments that must change."""
    changes: dict[str, Any] = {}
    for name, value in (("input", input), ("offsets", offsets), ("per_sample_weights", per_sample_weights)):
        if not isinstance(value, Tensor):
            continue
        if value.is_nested:
            changes[name] = value.values().contiguous()
        elif not value.is_contiguous():  # strides are part of a key, and those of a slice change with its length
            changes[name] = value.contiguous()
        elif not value.ndim:
            raise ArgumentError(f"{name} of an embedding bag needs at least one dimension")
    if "input" in changes and input.is_nested:
        changes["offsets"], changes["include_last_offset"] = input.offsets(), True  # type: ignore[attr-defined]
    elif include_last_offset and isinstance(offsets, Tensor) and offsets.shape == (1,):  # no bags
        changes["offsets"], changes["include_last_offset"] = offsets[:0], False
    return changes
