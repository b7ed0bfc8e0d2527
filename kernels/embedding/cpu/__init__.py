"""The CPU strategies, one for each job. A task takes a whole row, and the C++ compiler vectorises its columns.

gather     `embedding`: copies rows
pool       `embedding_bag`: sums a bag's rows, or takes their mean or maximum
counted    the table's dense gradient, by a counting sort; it is deterministic
spread     the values of a bag's sparse gradient
dot        the gradient of `per_sample_weights`
clip       the gradient of fake quantization

Every config is valid, and the default is the first value of each knob.
"""

from functools import partial

from autotune import ArgumentError, Template

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from ..arguments import IndexRangeError
from ..problem import layouts, supported

_template = partial(
    Template,
    device="cpu",
    space=space_file("embedding"),
    covers=supported,
    strided=True,
    layouts=layouts,
    pass_configs=PASS_CONFIGS["cpu"],
)
_BAD_INDEX = {"bad_index": IndexRangeError("index out of range: each must be from 0 to the table's rows less one")}
_BAD_OFFSETS = {
    "bad_offsets": ArgumentError("offsets must start at 0, never decrease, and not exceed the length of input")
}

TEMPLATES = {
    "lookup": [_template(f"{__name__}.gather:gather", raises=_BAD_INDEX)],
    "bag": [_template(f"{__name__}.pool:pool", raises=_BAD_OFFSETS | _BAD_INDEX)],
    "dense_gradient": [
        _template(f"{__name__}.counted:counted", scratch=["starts", "slots"], zeroed=["starts"], raises=_BAD_INDEX)
    ],
    "sparse_gradient": [_template(f"{__name__}.spread:spread")],
    "sample_weights_gradient": [_template(f"{__name__}.dot:dot")],
    "quantization_gradient": [_template(f"{__name__}.clip:clip")],
}
