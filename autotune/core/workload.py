"""What a call looks like to the tuner: shapes, layouts, dtypes and static arguments, never tensor values."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

FULL_ALIGNMENT = 16
"""Bytes in the widest load. Addresses aligned to this or more are all alike."""

SHARED_DIGITS = 18
"""Of a key. The keys of a workload's size ranges differ from its own only after these."""


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def _as_json(value: Any) -> Any:
    return value.to_json() if hasattr(value, "to_json") else str(value)


def digest(value: Any) -> str:
    """A name for a JSON value that is the same in every process."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=_as_json)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def key_of(described: Mapping[str, Any]) -> str:
    """Of a workload that is given as JSON."""
    whole = digest({name: value for name, value in described.items() if name != "ranges"})
    return whole[:SHARED_DIGITS] + digest(described["ranges"])[SHARED_DIGITS:] if "ranges" in described else whole


def range_around(size: int) -> tuple[int, int]:
    """The least and the greatest of the sizes that are tuned as one. Each range ends at a power of two.

    >>> range_around(100)
    (65, 128)
    """
    greatest = 1 << max(size - 1, 0).bit_length()
    return greatest // 2 + 1, greatest


def middle_around(size: int) -> int:
    """An odd size in the middle of its range.

    >>> middle_around(100)
    95
    """
    return (sum(range_around(size)) // 2 - 1) | 1


def doublings_apart(a: Mapping[str, int], b: Mapping[str, int]) -> float:
    """Between the ranges of two sets of dynamic sizes."""
    return sum(abs(math.log2(range_around(a[name])[1] / range_around(b[name])[1])) for name in a.keys() & b.keys())


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def channels_last_strides(shape: Sequence[int]) -> tuple[int, ...]:
    batch, *spatial, channel = contiguous_strides((shape[0], *shape[2:], shape[1]))
    return (batch, channel, *spatial)


@dataclass(frozen=True)
class TensorSpec:
    """A tensor without its values. `strides` is None when it is contiguous; `align` is in bytes.

    >>> TensorSpec((8, 64), "float16").nbytes
    1024
    """

    shape: tuple[Any, ...]
    dtype: str
    strides: tuple[int, ...] | None = None
    align: int = FULL_ALIGNMENT
    # With those of dimensions of size 1, from which PyTorch may choose a result's layout. They are no part of a key.
    given_strides: tuple[int, ...] | None = field(default=None, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        if self.strides is not None:
            object.__setattr__(self, "given_strides", tuple(self.strides))
            # The stride of a dimension of size 1 addresses nothing, so it must not tell two layouts apart.
            packed = contiguous_strides(self.shape)
            strides = self._filled_from(packed)
            if strides == packed or self.numel == 0:
                object.__setattr__(self, "strides", None)
            elif self.ndim in (4, 5) and self._filled_from(last := channels_last_strides(self.shape)) == last:
                object.__setattr__(self, "strides", last)  # PyTorch reads even those strides to choose a layout
            else:
                object.__setattr__(self, "strides", strides)

    def _filled_from(self, other: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(a if size != 1 else b for size, a, b in zip(self.shape, self.element_strides, other, strict=True))

    @classmethod
    def of(cls, tensor: torch.Tensor, address: int = 0) -> TensorSpec:
        address |= FULL_ALIGNMENT
        strides = None if tensor.is_contiguous() else tensor.stride()
        spec = cls(tuple(tensor.shape), dtype_name(tensor.dtype), strides, address & -address)
        object.__setattr__(spec, "given_strides", tensor.stride())
        return spec

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def itemsize(self) -> int:
        return self.torch_dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize

    @property
    def extent(self) -> int:
        """The elements from its first to its last in memory."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.element_strides, strict=True))

    @property
    def element_strides(self) -> tuple[int, ...]:
        return self.strides or contiguous_strides(self.shape)

    def packed(self) -> TensorSpec:
        """The contiguous, aligned tensor of this shape and dtype."""
        return self if self.strides is None and self.align == FULL_ALIGNMENT else TensorSpec(self.shape, self.dtype)

    def channels_last(self) -> TensorSpec:
        """The dense, aligned tensor of this shape and dtype whose second dimension is the innermost."""
        return TensorSpec(self.shape, self.dtype, channels_last_strides(self.shape))

    def empty(self, device: torch.device | str) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.element_strides, dtype=self.torch_dtype, device=device)

    def to_json(self) -> dict[str, Any]:
        described: dict[str, Any] = {"shape": list(self.shape), "dtype": self.dtype}
        if self.strides is not None:
            described["strides"] = list(self.strides)
        if self.align != FULL_ALIGNMENT:
            described["align"] = self.align
        return described


@dataclass(frozen=True)
class Dynamic:
    """Stands for a dynamic dimension in keys. A template receives it as a `T.dynamic` of this name."""

    name: str

    def to_json(self) -> str:
        return self.name


@dataclass(frozen=True)
class Workload:
    """One call of an op. `workload[name]` gives an argument: a `TensorSpec`, None, or its plain value."""

    op: str
    tensors: Mapping[str, TensorSpec | None]
    statics: Mapping[str, Any] = field(default_factory=dict)
    scalars: Mapping[str, Any] = field(default_factory=dict, compare=False)
    dynamic: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    variant: str | None = None
    is_ranged: bool = False  # it stands only for dynamic sizes like its own, as it does while it is tuned
    requires_grad: frozenset[str] = field(default=frozenset(), compare=False)  # the gradients that the call records
    varies: bool = False  # whether its op's `varies` made it, of a call that could have a kernel for its size alone

    def __getitem__(self, name: str) -> Any:
        return {**self.tensors, **self.statics, **self.scalars}[name]

    @property
    def present(self) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in self.tensors.items() if spec is not None}

    @property
    def dynamic_sizes(self) -> dict[str, int]:
        if not self.dynamic:
            return {}
        axes = ((spec, self.dynamic.get(name, {})) for name, spec in self.present.items())
        return {symbol: spec.shape[axis] for spec, symbols in axes for axis, symbol in symbols.items()}

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        return {name: range_around(size) for name, size in self.dynamic_sizes.items()}

    def ranged(self) -> Workload:
        return replace(self, is_ranged=True) if self.dynamic_sizes else self

    def for_any_size(self) -> Workload:
        return replace(self, is_ranged=False) if self.is_ranged else self

    def fixed(self) -> Workload:
        """The workload of a call with these very tensors."""
        return replace(self, dynamic={}, is_ranged=False, varies=False) if self.varies else self

    def resized(self, size_of: Any) -> Workload:
        """This workload with each dynamic dimension set to `size_of(name, size)`."""
        tensors = dict(self.tensors)
        for name, spec in self.present.items():
            if axes := {axis % spec.ndim: symbol for axis, symbol in self.dynamic.get(name, {}).items()}:
                shape = [size_of(axes[axis], size) if axis in axes else size for axis, size in enumerate(spec.shape)]
                tensors[name] = resized = TensorSpec(tuple(shape), spec.dtype, None, spec.align)
                object.__setattr__(resized, "strides", spec.strides)  # they cannot be normalised against symbols
        return replace(self, tensors=tensors, is_ranged=False)

    def symbolic(self) -> Workload:
        """What keys and templates see: no run-time scalars, and names in place of dynamic sizes."""
        return replace(self.resized(lambda name, size: Dynamic(name)), scalars={})

    def shapeless(self) -> Workload:
        """What a generic template sees: of each tensor, only its rank and dtype."""
        tensors = {name: spec and TensorSpec((None,) * spec.ndim, spec.dtype) for name, spec in self.tensors.items()}
        return Workload(self.op, tensors, self.statics, variant=self.variant)

    def to_json(self) -> dict[str, Any]:
        tensors = (self.symbolic() if self.dynamic else self).present
        described = {"op": self.op, "tensors": tensors, "statics": self.statics}
        optional = {"variant": self.variant, "ranges": self.is_ranged and self.ranges}
        described |= {name: value for name, value in optional.items() if value}
        return json.loads(json.dumps(described, default=_as_json))

    @cached_property
    def key(self) -> str:
        return key_of(self.to_json())


def distance(a: Mapping[str, Any], b: Mapping[str, Any]) -> float:
    """How unlike two workloads of one op are, given as JSON: a doubled dimension or another dtype counts about 1."""
    a, b = _beside(a, b), _beside(b, a)
    total = 2.0 * sum(a["statics"].get(name) != b["statics"].get(name) for name in {*a["statics"], *b["statics"]})
    total += 0.25 * len(a["tensors"].keys() ^ b["tensors"].keys())
    total += doublings_apart(*({name: ends[1] for name, ends in each.get("ranges", {}).items()} for each in (a, b)))
    pairs = [(spec, b["tensors"][name]) for name, spec in a["tensors"].items() if name in b["tensors"]]
    # Tensors count by their size, so that a bias does not weigh as much as the activations.
    weights = [math.prod(_sizes(x)) + math.prod(_sizes(y)) for x, y in pairs]
    return total + sum(weight * _tensor_distance(*pair) for weight, pair in zip(weights, pairs, strict=True)) / max(
        sum(weights), 1
    )


def _beside(described: Mapping[str, Any], other: Mapping[str, Any]) -> Mapping[str, Any]:
    """Beside a workload of fixed sizes, a range counts as its greatest size."""
    ends = described.get("ranges")
    if not ends or any(isinstance(size, str) for spec in other["tensors"].values() for size in spec["shape"]):
        return described
    tensors = {
        name: {**spec, "shape": [ends[size][1] if size in ends else size for size in spec["shape"]]}
        for name, spec in described["tensors"].items()
    }
    return {"statics": described["statics"], "tensors": tensors}


def _sizes(spec: Mapping[str, Any]) -> list[int]:
    return [max(size, 1) if isinstance(size, int) else 1 for size in spec["shape"]] or [1]


def _tensor_distance(a: Mapping[str, Any], b: Mapping[str, Any]) -> float:
    x, y = _sizes(a), _sizes(b)
    rank = min(len(x), len(y))
    x, y = ([*sizes[: rank - 1], math.prod(sizes[rank - 1 :])] for sizes in (x, y))
    total = sum(abs(math.log2(p / q)) for p, q in zip(x, y, strict=True))
    if a["dtype"] != b["dtype"]:
        total += 0.25 if {a["dtype"], b["dtype"]} == {"float16", "bfloat16"} else 1.0
    return total + (("strides" in a) != ("strides" in b)) + 0.25 * (a.get("align") != b.get("align"))
