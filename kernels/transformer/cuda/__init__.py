"""The CUDA strategy."""

from autotune import Template

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from ..problem import covers, layouts

TEMPLATES = (
    Template(
        f"{__name__}.pairs:pairs",
        device="cuda",
        space=space_file("transformer"),
        covers=covers,
        strided=True,
        layouts=layouts,
        pass_configs=PASS_CONFIGS["cuda"],
    ),
)
