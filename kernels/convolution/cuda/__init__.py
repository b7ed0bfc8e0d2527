"""The CUDA strategies. An untuned call gets the first that covers it and has a default for it.

depthwise/window.py   depthwise, whenever a thread's weights and rows fit in registers
depthwise/direct.py   any other depthwise problem: huge kernels, strides or multipliers
dense/im2col.py       channels-last on Hopper, in one group
dense/folded.py       the same with few channels, as in a stem
dense/halo.py         16-bit floats, a stride of 1 and large images: the forward pass and the input's gradient
dense/halo_sums.py    the weight's gradient of the same
dense/gather.py       every problem that is not depthwise, as a matrix product
"""

from functools import partial

import autotune

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from ..problem import layouts
from .dense import folded_configs, gather_configs, halo_configs, im2col_configs
from .depthwise import configs as depthwise_configs

_template = partial(
    autotune.Template,
    device="cuda",
    space=space_file("convolution"),
    layouts=layouts,
    pass_configs=PASS_CONFIGS["cuda"],
)
_window = partial(
    _template,
    name="depthwise_window",
    covers=depthwise_configs.covers,
    valid=depthwise_configs.valid,
    default=depthwise_configs.default,
)
_direct = partial(_template, name="depthwise_direct", covers=depthwise_configs.covers, space={}, default={})

_GATHER = _template(
    f"{__name__}.dense.gather:gather",
    covers=gather_configs.covers,
    valid=gather_configs.valid,
    default=gather_configs.default,
    scratch=["partials"],
)
_IM2COL = _template(
    f"{__name__}.dense.im2col:im2col",
    covers=im2col_configs.covers,
    valid=im2col_configs.valid,
    default=im2col_configs.default,
    trust_default=True,
    guesses=im2col_configs.guesses,
    layouts=im2col_configs.layouts,
    scratch=["partials"],
)
_FOLDED = _template(
    f"{__name__}.dense.folded:folded",
    covers=folded_configs.covers,
    valid=folded_configs.valid,
    default=folded_configs.default,
    trust_default=True,
    guesses=folded_configs.guesses,
    scratch=["images", "filters", "partials", "not_finite"],
    zeroed=["not_finite"],
)
_HALO = _template(
    f"{__name__}.dense.halo:halo",
    covers=halo_configs.covers,
    valid=halo_configs.halo_valid,
    default=halo_configs.halo_default,
)
_HALO_SUMS = _template(
    f"{__name__}.dense.halo_sums:halo_sums",
    covers=halo_configs.covers,
    valid=halo_configs.sums_valid,
    default=halo_configs.sums_default,
    scratch=["partials"],
)

_CONVOLUTION = (
    _window(f"{__name__}.depthwise.window:window"),
    _direct(f"{__name__}.depthwise.direct:direct"),
    _IM2COL,
    _FOLDED,
    _HALO,
    _GATHER,
)
_WEIGHT_GRADIENT = (
    _window(f"{__name__}.depthwise.window:weight_gradient", scratch=["partials"]),
    _direct(f"{__name__}.depthwise.direct:weight_gradient", scratch=["partials"]),
    _IM2COL,
    _FOLDED,
    _HALO_SUMS,
    _GATHER,
)
TEMPLATES = {"forward": _CONVOLUTION, "input": _CONVOLUTION, "weight": _WEIGHT_GRADIENT}
