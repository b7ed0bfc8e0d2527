"""The strategies of each embedding op. Kernels are named, so TileLang is not imported."""

from functools import partial
from typing import Any

import autotune

from ..passes import PASS_CONFIGS
from ..spaces import space_file
from . import geometry
from .arguments import IndexRangeError
from .problem import layouts, supported

_BAD_INDEX = {"bad_index": IndexRangeError("index out of range: each must be from 0 to the table's rows less one")}
_BAD_OFFSETS = {
    "bad_offsets": autotune.ArgumentError("offsets must start at 0, never decrease, and not exceed the length of input")
}
_GROUPS = ("ranges", "keys", "places", "sources", "factors", "partials")


def _template(device: str, kernel: str, **options: Any) -> autotune.Template:
    return autotune.Template(
        f"{__package__}.{kernel}",
        device=device,
        space=space_file("embedding"),
        strided=True,
        layouts=layouts,
        pass_configs=PASS_CONFIGS[device],
        **{"covers": supported, **options},
    )


_cpu = partial(_template, "cpu")
_cuda = partial(_template, "cuda", valid=geometry.cuda_valid, default=geometry.lookups_default)
_cuda_table = partial(_cuda, default=geometry.table_default, valid=geometry.table_valid, zeroed=["ranges"])

LOOKUPS = (_cuda("cuda_lookups:gather", default=geometry.gather_default), _cpu("cpu_lookups:gather", raises=_BAD_INDEX))
BAGS = (
    _cuda("cuda_bags:pool", default=geometry.bags_default),
    _cpu("cpu_bags:pool", raises=_BAD_OFFSETS | _BAD_INDEX),
)
TABLE = (
    _cuda_table("cuda_table:counted", covers=geometry.counted_covers, scratch=_GROUPS),
    _cuda_table("cuda_table:radix", scratch=[*_GROUPS, "tallies", "totals"]),
    _cpu("cpu_table:counted", scratch=["starts", "slots"], zeroed=["starts"], raises=_BAD_INDEX),
)
SPARSE = (_cuda("cuda_lookups:spread"), _cpu("cpu_lookups:spread"))
SAMPLE_WEIGHTS = (_cuda("cuda_lookups:dot"), _cpu("cpu_lookups:dot"))
CLIPPING = (_cuda("cuda_lookups:clip"), _cpu("cpu_lookups:clip"))
