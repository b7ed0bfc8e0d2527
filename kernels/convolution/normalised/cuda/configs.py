"""What `conv2d_batch_norm` asks of the convolution's strategies and tilings, beyond what `conv2d` does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

from autotune import Device, TensorSpec, Workload

from ....pieces.hopper import defaults
from ....pieces.hopper.product import Product
from ....pieces.hopper.tiling import Tiling
from ...cuda.dense import folded_configs, im2col_configs
from ...problem import Problem, problem_of
from ..problem import layouts


class StripTiling(Tiling):
    """All of a block's jobs lie in one strip of columns, at the price of a few idle multiprocessors."""

    @property
    def clusters(self) -> int:
        return super().clusters // self.jobs_across * self.jobs_across

    @property
    def shares(self) -> int:
        """The blocks in a strip."""
        return self.clusters // self.jobs_across * self.cluster_shape[0]

    def is_valid(self) -> bool:
        return self.swizzle == 1 and self.clusters > 0 and super().is_valid() and self.is_staged and not self.is_split


def _in_strips(product: Product, device: Device) -> Iterator[StripTiling]:
    tilings = (StripTiling(*each._replace(swizzle=1)) for each in defaults.candidates(product, device, may_swap=False))
    return filter(StripTiling.is_valid, tilings)


@lru_cache(maxsize=256)
def _best_strips(product: Product, device: Device) -> StripTiling | None:
    return min(_in_strips(product, device), key=defaults.cycles, default=None)


def _reads_every_pixel(problem: Problem) -> bool:
    """Then a NaN that a folded tap of zero meets is in the statistics anyway, and no sum need be made again."""
    axes = zip(problem.in_size, problem.out_size, problem.kernel, problem.stride, problem.padding, strict=True)
    return all(taps >= step and (places - 1) * step + taps - pad >= size for size, places, taps, step, pad in axes)


class Strategy(NamedTuple):
    """A template's callbacks, from the module that has those of `conv2d`'s template."""

    configs: ModuleType

    def covers(self, workload: Workload, device: Device) -> bool:
        problem = problem_of(workload)
        if not self.configs.covers(workload, device):
            return False
        has_idle_taps = self.configs is folded_configs and folded_configs.adds_taps(problem)
        if workload["training"] and has_idle_taps and not _reads_every_pixel(problem):
            return False
        return self.default(workload, device) is not None

    def valid(self, workload: Workload, device: Device, **knobs: Any) -> bool:
        is_valid = self.configs.valid(workload, device, **knobs)
        return bool(is_valid and (not workload["training"] or self.tiling(workload, device, knobs).is_valid()))

    def default(self, workload: Workload, device: Device) -> dict[str, Any] | None:
        product = self.configs.product_of(problem_of(workload))
        if not workload["training"]:
            return defaults.best(product, device)
        tiling = _best_strips(product, device)
        return None if tiling is None else defaults.config_of(tiling)

    def guesses(self, workload: Workload, device: Device) -> list[dict[str, Any]]:
        if not workload["training"]:
            return list(self.configs.guesses(workload, device))
        return defaults.guesses(_in_strips(self.configs.product_of(problem_of(workload)), device))

    def tiling(self, workload: Workload, device: Device, knobs: Mapping[str, Any]) -> Tiling:
        kind = StripTiling if workload["training"] else Tiling
        return kind.of(self.configs.product_of(problem_of(workload)), device, knobs)


IM2COL, FOLDED = Strategy(im2col_configs), Strategy(folded_configs)


def im2col_layouts(workload: Workload) -> dict[str, TensorSpec]:
    return layouts(workload) | im2col_configs.layouts(workload)
