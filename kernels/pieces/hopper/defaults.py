"""Of a few good tiles, those that a model of the card finds fastest: for an untuned call, and to open a search."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from autotune import Device

from .product import STEP_BYTES, Product
from .tiling import FEW_ROWS, KNOBS, LOWEST_STRIP, Tiling

# Rows, columns, warpgroups, and whether they alternate.
_TILES = (
    *((128, columns, 2, False) for columns in (256, 224, 192, 160, 128, 96, 64, 32)),
    *((256, columns, 2, False) for columns in (160, 128, 64)),
    *((192, columns, 3, False) for columns in (192, 128, 96)),
    *((128, columns, 2, True) for columns in (192, 160, 128, 96, 64)),
    *((64, columns, 2, True) for columns in (256, 128)),
    *((64, columns, 1, False) for columns in (256, 192, 128, 64, 32)),
    *((256, columns, 2, True) for columns in (64, 32)),
    (384, 128, 3, False),
)
_SWAPPED = tuple((rows, columns, 1, False) for rows in (128, 64) for columns in (16, 32))
_FINE = (
    *((128, columns, 2, False) for columns in (48, 80, 96, 104, 112, 144, 176, 208, 240)),
    *((192, columns, 3, False) for columns in (48, 80, 96, 104, 112, 144, 160, 176)),
    *((256, columns, 2, False) for columns in (80, 96, 104, 112, 144, 176)),
)
"""Swapped too, for more rows than fill one tile."""
_SPLITS = (1, 2, 3, 4, 5, 7, 8, 11, 16, 22, 32, 44, 64, 128)

# In clock cycles, or in bytes for each. They were fitted to the times of products and convolutions of real models.
_SUMS_PER_CYCLE = 32  # that the tensor cores take through a step
_IDLE_COLUMNS = 8  # what the start of each wgmma is worth
_FILL_RATE, _STORE_RATE = 98, 26  # of one multiprocessor
_POWER_RATE = 300  # traffic costs power, and so slows even a product that the tensor cores limit
_MEMORY_RATE, _SHARE_RATE = 2400, 1800  # of the card
_LATENCY, _STEP, _EPILOGUE, _CLUSTER, _SECOND_LAUNCH = 900, 150, 370, 2400, 1300
_BOX = 120  # the least that TMA takes for one, however short its runs; fitted to sampled shapes
_TRANSPOSE = 3  # for each row and column of a stage
_UNSTAGED = 3  # how much longer single elements take to store
_NARROW = 1.5  # and runs of 32 bytes
_EXPOSED = 0.27  # the share of an epilogue that alternating does not hide

_LEAST_TRIMMED_STEPS = 8  # in a shorter job, trimming costs as often as it gains
_GUESSES = 8
_ALIKE = 1.05  # a config's handicap for each guess that has its tile, since the model errs alike on those


def candidates(product: Product, device: Device, may_swap: bool) -> Iterator[Tiling]:
    swapped = (*_SWAPPED, *_FINE * (product.rows > FEW_ROWS)) if may_swap else ()
    tiles = [(tile, False) for tile in _TILES] + [(tile, True) for tile in swapped]
    for (tile, swap), multicast in itertools.product(tiles, ("none", "right", "left")):
        for splits in _SPLITS:
            tiling = Tiling(product, device, *tile, multicast, 1, splits, swap)
            if splits > 1 and tiling.jobs > 3 * device.units:
                break
            if tiling.is_valid():
                heights = (8 // tiling.cluster_shape[0], LOWEST_STRIP) if tiling.jobs_across > 8 else ()
                yield next(filter(Tiling.is_valid, (tiling._replace(swizzle=each) for each in heights)), tiling)


def _limited(*times: float) -> float:
    """Of things that overlap: the longest, and somewhat more if others come near it."""
    return float(sum(each**3 for each in times) ** (1 / 3))


def cycles(tiling: Tiling) -> float:
    product, rows, columns, (below, beside) = tiling.product, tiling.rows, tiling.columns, tiling.cluster_shape
    multiplying = rows * (columns + _IDLE_COLUMNS) / _SUMS_PER_CYCLE + tiling.transposes * _TRANSPOSE * (rows + columns)
    multiplying += STEP_BYTES * (rows / beside + columns / below) / _POWER_RATE
    step = _limited(multiplying, tiling.stage_bytes / _FILL_RATE, _LATENCY / (tiling.stages - 1) + _STEP)
    loop = max(step, tiling.boxes * _BOX) * tiling.steps / product.phase_count
    stored = rows * columns * (4 if tiling.splits > 1 else product.itemsize)
    slowness = _UNSTAGED if not tiling.is_staged else _NARROW if tiling.swap else 1
    epilogue = _EPILOGUE + stored * slowness / _STORE_RATE
    if tiling.alternate:
        busy = tiling.turns * (max(loop, epilogue) + _EXPOSED * epilogue) + epilogue
    else:
        busy = tiling.turns * (loop + epilogue)
    results = product.rows * product.columns * product.phase_count
    operands = sum(each.view.span for each in tiling.operands)
    adding = _SECOND_LAUNCH + 4 * results * tiling.splits / _SHARE_RATE if tiling.splits > 1 else 0
    moving = (operands + results) * product.itemsize / _MEMORY_RATE
    return _limited(busy, moving) + adding + _CLUSTER * (tiling.cluster - 1)


@lru_cache(maxsize=256)
def _best(product: Product, device: Device, may_swap: bool) -> Tiling | None:
    return min(candidates(product, device, may_swap), key=cycles, default=None)


def best(product: Product, device: Device, may_swap: bool = False) -> dict[str, Any] | None:
    """Only a product can swap or trim. If its rows vary, most calls may have nothing to trim."""
    if (tiling := _best(product, device, may_swap)) is None:
        return None
    trimmed = tiling._replace(trim=True)
    should_trim = may_swap and not product.rows_vary and tiling.steps >= _LEAST_TRIMMED_STEPS and trimmed.is_valid()
    return config_of(trimmed if should_trim else tiling, may_swap)


def config_of(tiling: Tiling, may_swap: bool = False) -> dict[str, Any]:
    config = {name: getattr(tiling, name) for name in KNOBS if may_swap or name != "swap"}
    return config | ({"splits": "tail"} if tiling.splits_tail else {}) | ({"trim": True} if tiling.trim else {})


def guesses(tilings: Iterable[Tiling], is_product: bool = False) -> list[dict[str, Any]]:
    """The fastest few, and among them the knobs that the model does not know. Only a product can swap or trim."""
    times, chosen = {each: cycles(each) for each in tilings}, list[Tiling]()
    tails = {tail: time for each, time in times.items() if (tail := each._replace(splits_tail=True)).splits == 1}
    while times and len(chosen) < _GUESSES:
        chosen.append(pick := min(times, key=times.__getitem__))
        times = {each: time * _ALIKE ** (each.tile == pick.tile) for each, time in times.items() if each != pick}
    if valid := [each for each in tails if each.is_valid()]:
        chosen.insert(2, min(valid, key=lambda each: tails[each] * (1 - (1 - 1 / each.tail().shares) / each.turns)))
    trimmed = (each._replace(trim=True) for each in chosen[:2] if is_product)
    chosen[1:1] = itertools.islice((each for each in trimmed if each.is_valid()), 1)
    return [config_of(each, is_product) for each in chosen]
