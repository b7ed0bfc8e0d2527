"""The matrix product under TileOPs' name."""

from dataclasses import dataclass

from torch import Tensor

from .definition import mm


@dataclass
class GemmFwdOp:
    """`a @ b.T` by default. `tune=True` tunes each workload that has no winner when it is first called."""

    trans_a: bool = False
    trans_b: bool = True
    tune: bool = False

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        op = mm.tuning if self.tune else mm
        return op(a.t() if self.trans_a else a, b.t() if self.trans_b else b)
