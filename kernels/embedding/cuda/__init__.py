"""The CUDA strategies. In each, a team of up to 32 threads takes a row, or one tile of a wide row (see team.py).

gather     `embedding`: copies rows
pool       `embedding_bag`: sums a bag's rows, or takes their mean or maximum
scan       the table's dense gradient for a few lookups, in one launch; not for max mode
counted    the same for any number, in few launches, but not deterministic, and not for max mode
radix      the same by a stable sort, for every mode
spread     the values of a bag's sparse gradient
dot        the gradient of `per_sample_weights`
clip       the gradient of fake quantization
"""

from functools import partial

from autotune import Template

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from ..problem import layouts, supported
from . import configs

_template = partial(
    Template,
    device="cuda",
    space=space_file("embedding"),
    covers=supported,
    valid=configs.is_valid,
    default=configs.single_row_default,
    strided=True,
    layouts=layouts,
    pass_configs=PASS_CONFIGS["cuda"],
)
_dense = partial(_template, valid=configs.dense_is_valid, default=configs.dense_default, zeroed=["ranges"])
_SCRATCH = ("ranges", "keys", "places", "sources", "factors", "partials")

TEMPLATES = {
    "lookup": [_template(f"{__name__}.gather:gather", default=configs.gather_default)],
    "bag": [_template(f"{__name__}.pool:pool", default=configs.pool_default)],
    "dense_gradient": [
        _template(f"{__name__}.scan:scan", covers=configs.scan_covers, default=configs.scan_default),
        _dense(f"{__name__}.counted:counted", covers=configs.counted_covers, scratch=_SCRATCH),
        _dense(f"{__name__}.radix:radix", scratch=[*_SCRATCH, "tallies", "totals"]),
    ],
    "sparse_gradient": [_template(f"{__name__}.spread:spread")],
    "sample_weights_gradient": [_template(f"{__name__}.dot:dot")],
    "quantization_gradient": [_template(f"{__name__}.clip:clip")],
}
