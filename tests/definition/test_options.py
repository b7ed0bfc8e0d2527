"""Help, errors and the manual all follow from the one declaration of each option."""

import ast
import inspect
import re

import pytest
from helpers import ROOT
from toy_ops import scale_kernel

import autotune
from autotune.definition.options import options_of

pytestmark = pytest.mark.quick

each_owner = pytest.mark.parametrize("owner", [autotune.op, autotune.Template], ids=["op", "Template"])


@each_owner
def test_the_manual_has_each_option_with_its_default_and_description(owner):
    page = (ROOT / "docs" / "writing-an-op.md").read_text()
    section = re.search(rf"(?ms)^## `[@a-z.]*{owner.__name__}`$(.*?)^## ", page)[1]
    rows = re.findall(r"(?m)^\| `(\w+)` \| `?(.*?)`? \| (.*) \|$", section)
    options, parameters = options_of(owner), inspect.signature(owner).parameters
    assert [name for name, _, _ in rows] == [*options] == [name for name in parameters if name != "templates"]
    for name, default, text in rows:
        assert text.startswith(options[name].description)  # the manual may add details and links
        declared = {} if repr(parameters[name].default) == "<factory>" else parameters[name].default
        assert (ast.literal_eval(default) if default else inspect.Parameter.empty) == declared


@each_owner
def test_help_describes_each_option_once(owner):
    text = " ".join(owner.__doc__.split())
    for name, option in options_of(owner).items():
        assert f"{name}: {option.description}" in text
    assert "Option" not in str(inspect.signature(owner)).replace("Optional", "")


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(TypeError, match="op has no option 'scalar'; did you mean 'scalars'"):
        autotune.op(autotune.Template(scale_kernel), scalar="factor")
    with pytest.raises(TypeError, match="Template has no option 'spaces'; did you mean 'space'"):
        autotune.Template(scale_kernel, spaces={})


def test_options_are_kept_in_one_form():
    @autotune.op(autotune.Template(scale_kernel, zeroed="y"), aliases="other", mutates="x", outputs="y", inputs=print)
    def in_one_form(x):
        return x.sin_()

    op = in_one_form.definition
    assert (op.aliases, op.mutates, op.outputs, op.dynamic) == (("other",), {"x": None}, ("y",), {})
    assert (op.inputs, op.templates[0].zeroed) == ({"typical": print}, ("y",))
