"""The pointwise ops under TileOPs' names. `tune=True` tunes each workload that has no winner on its first call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from .activations import gelu, gelu_and_mul, silu, silu_and_mul
from .definition import OPS


@dataclass(kw_only=True)
class _Op:
    op: ClassVar[Callable[..., Tensor]]
    tune: bool = False

    def _run(self, *tensors: Tensor, **options: float | str) -> Tensor:
        op = type(self).op
        return (op.tuning if self.tune else op)(*tensors, **options)  # type: ignore[attr-defined]


class _Unary(_Op):
    def __call__(self, input: Tensor) -> Tensor:
        return self._run(input)


@dataclass
class _Activation(_Op):
    inplace: bool = False

    def __call__(self, input: Tensor) -> Tensor:
        return self._run(input, inplace=self.inplace)


@dataclass
class _Round(_Op):
    decimals: int = 0

    def __call__(self, input: Tensor) -> Tensor:
        return self._run(input, decimals=self.decimals)


@dataclass
class _Add(_Op):
    alpha: float = 1

    def __call__(self, input: Tensor, other: Tensor) -> Tensor:
        return self._run(input, other, alpha=self.alpha)


@dataclass
class _Gelu(_Op):
    approximate: str = "none"

    def __call__(self, input: Tensor) -> Tensor:
        return self._run(input, approximate=self.approximate)


class _Gated(_Op):
    options: ClassVar[dict[str, str]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        """The first half of the last dimension is the gate."""
        return self._run(*x.tensor_split(2, -1), **self.options)


def _class(title: str, base: type[_Op], op: Callable[..., Tensor], **members: object) -> type[_Op]:
    return type(title, (base,), {"op": op, "__module__": __name__, **members})


_BASES: dict[str, type[_Op]] = {"relu": _Activation, "hardswish": _Activation, "round": _Round, "add": _Add}
_CLASSES = (
    *(_class(f"{name.capitalize()}FwdOp", _BASES.get(name, _Unary), op) for name, op in OPS.items()),
    _class("SiluFwdOp", _Activation, silu),
    _class("GeluFwdOp", _Gelu, gelu),
    _class("SiluAndMulFwdOp", _Gated, silu_and_mul),
    _class("GeluAndMulFwdOp", _Gated, gelu_and_mul),
    _class("GeluTanhAndMulFwdOp", _Gated, gelu_and_mul, options={"approximate": "tanh"}),
)
CLASSES = {each.__name__: each for each in _CLASSES}
globals().update(CLASSES)  # where pickle looks for them
