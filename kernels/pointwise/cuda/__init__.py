"""The CUDA strategies.

tiles     any formula, built for one shape; read this one first
generic   the same with its sizes given at run time, for misses past the limit on builds
teams     `sum_to_shape`

The first two serve many ops, so their templates are made for each op's formula.
"""

from functools import partial

from autotune import Template

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from .. import any_shape, problem, reduction
from . import configs

_template = partial(Template, device="cuda", strided=True, pass_configs=PASS_CONFIGS["cuda"])


def tiles_template(formula_of: problem.FormulaOf) -> Template:
    return _template(
        f"{__name__}.tiles:tiles",
        space=space_file("pointwise"),
        params=partial(problem.params, formula_of),
        covers=partial(problem.covers, formula_of),
        valid=partial(configs.tiles_valid, formula_of),
        default=partial(configs.tiles_default, formula_of),
    )


def generic_template(formula_of: problem.FormulaOf) -> Template:
    return _template(
        f"{__name__}.generic:generic",
        params=partial(problem.params, formula_of),
        covers=partial(problem.covers, formula_of),
        default=partial(any_shape.form, formula_of),
        generic=partial(any_shape.sizes, formula_of),
        layouts=any_shape.layouts,
    )


SUM_TEMPLATE = _template(
    f"{__name__}.teams:teams",
    space=space_file("pointwise"),
    covers=reduction.covers,
    valid=configs.teams_valid,
    default=configs.teams_default,
    scratch=["partials"],
)
