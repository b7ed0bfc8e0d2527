"""The pointwise ops under TileOPs' names. `tune=True` tunes each workload that has no winner on its first call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from .definition import OPS


@dataclass(kw_only=True)
class _Op:
    op: ClassVar[Callable[..., Tensor]]
    tune: bool = False

    def _run(self, *tensors: Tensor, **options: float) -> Tensor:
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


_BASES = {"relu": _Activation, "hardswish": _Activation, "round": _Round, "add": _Add}
CLASSES = {
    (title := f"{name.capitalize()}FwdOp"): type(title, (_BASES.get(name, _Unary),), {"op": op, "__module__": __name__})
    for name, op in OPS.items()
}
globals().update(CLASSES)  # where pickle looks for them
