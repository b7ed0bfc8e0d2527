"""An annotation means the same however it is spelt, as an object or as text."""

import enum
import inspect
import runpy
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, NamedTuple, NewType, Optional, TypeVar, Union

import pytest
import torch
from torch import Tensor, nn
from typing_extensions import TypeAliasType

from autotune import ArgumentError, DefinitionError
from autotune.definition.signature import count_results, read_arguments
from autotune.manifest.spellings import argument_value

pytestmark = pytest.mark.quick

Item = TypeVar("Item")
Bounded = TypeVar("Bounded", bound=Tensor)
Activations, Logits = Tensor, NewType("Logits", Tensor)
Pair = TypeAliasType("Pair", tuple[Item, Item], type_params=(Item,))
Nested = Union[int, list["Nested"]]  # noqa: UP007
Shaped = type("Shaped", (), {"array_type": Tensor})  # as jaxtyping makes them


class Moments(NamedTuple):
    mean: Tensor
    variance: "Activations"


class Rounding(enum.Enum):
    UP = 1
    DOWN = "floor"


def annotated(annotation, result=inspect.Signature.empty):
    def reference(x: Tensor, value): ...

    reference.__annotations__ |= {"value": annotation, "return": result}
    return reference


def described(reference, scalars=()):
    return [f"{each.kind} {each.type}{'?' * each.optional}" for each in read_arguments(reference, scalars)]


SPELLINGS = {
    "tensor Tensor": [
        "Activations", "Logits", "Bounded", "Shaped", "nn.Parameter", "torch.LongTensor", "Annotated[Tensor, 'None']",
    ],
    "tensor Tensor?": ["Optional['Activations']", "Union[None, Logits]", "nn.Parameter | None"],
    "static str": ["Literal['Tensor', 'None', 'list']", "Annotated[str, int]", "typing.Final[str]"],
    "static int?": ["Literal[1, 2, None]"],
    "static float": ["Union[int, float]", "torch.types.Number"],
    "static int[]": ["Pair[int]", "torch.Size", "Nested", "Sequence[Literal[0, 1]]", "typing.Tuple[int, ...]"],
    "static ScalarType?": ["Optional[torch.dtype]"],
    "static None": ["Callable[[Tensor], Tensor]", "dict[str, int]", "Rounding", "typing.Any"],
}  # fmt: skip


@pytest.mark.parametrize(("meaning", "text"), [(key, each) for key, texts in SPELLINGS.items() for each in texts])
def test_spellings(meaning, text):
    names = {"typing": typing, "nn": nn, "Annotated": Annotated, "Callable": Callable, "Optional": Optional}
    evaluated = eval(text, globals(), names | {"torch": torch, "Literal": Literal, "Sequence": Sequence})
    assert [described(annotated(each))[1] for each in (text, evaluated, repr(text))] == [meaning] * 3


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("Float[Tensor, 'rows None']", "tensor Tensor"),
        ("Optional[shapes.Float[Tensor, '...']]", "tensor Tensor?"),
        ("'Tensor' | None", "tensor Tensor?"),
        ("Tensor['rows']", "tensor Tensor"),
        ("Unknown | int", "static int"),
        ("Unknown", "static None"),
        ("how to round", "static None"),
    ],
)
def test_text_that_python_cannot_evaluate(text, meaning):
    assert described(annotated(text))[1] == meaning


@pytest.mark.parametrize(
    ("result", "count"),
    [
        (None, 0), ("Activations", 1), ("Unknown", 1), (Moments, 2), ("Moments", 2), (Pair[Tensor], 2),
        ("tuple[Logits, Tensor | None, int]", 2), (Tensor | tuple[Tensor, Tensor], 2), (Annotated[Tensor, "Tensor"], 1),
    ],
)  # fmt: skip
def test_results(result, count):
    assert count_results(annotated(int, result)) == count


def test_aliases_of_enclosing_functions():
    Weights, Activations = Tensor, float  # noqa: F841

    def factory():
        Axes = list[int]

        def reference(x: "Weights", axes: "Axes", scale: "Activations"): ...

        return described(reference)

    assert factory() == ["tensor Tensor", "static int[]", "static float"]


def test_names_that_the_module_has_not_bound(tmp_path):
    (tmp_path / "ops.py").write_text("""
from __future__ import annotations
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    import not_installed
    from not_installed import Images, Scale
    from torch.nn import Parameter as Weights, Missing
    Bias = Weights | None

def resolved(weight: Weights, bias: Bias, axes: Later, how: not_installed.How): ...
def unresolved(x: Images, y: Images | None, scale: Scale, how: Scale = "up"): ...
found = described(resolved), described(unresolved, ["scale"])
Later = tuple[int, ...]
""")
    module = runpy.run_path(str(tmp_path / "ops.py"), {"described": described})
    assert module["found"] == (
        ["tensor Tensor", "tensor Tensor?", "static int[]", "static None"],
        ["tensor Tensor", "tensor Tensor?", "scalar float", "static str"],
    )
    assert "Weights" not in module


def test_a_made_up_signature():
    def reference(*arguments): ...

    kinds = {"x": "Tensor", "slope": "float"}
    reference.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind) for name, kind in kinds.items()]
    )
    assert described(reference, ["slope"]) == ["tensor Tensor", "scalar float"]
    with pytest.raises(DefinitionError, match="must be a float"):
        read_arguments(reference, ["x"])


def test_a_number_or_a_word():
    _, padding = read_arguments(annotated(int | Literal["same"]), ())
    assert [argument_value(padding, each) for each in ("same", "2", 2.0)] == ["same", 2, 2]


def test_an_enum_is_given_by_member_name_or_value():
    _, how = read_arguments(annotated(Rounding), ())
    assert {how.normalise(each) for each in (Rounding.DOWN, "DOWN", "floor", "Rounding.DOWN")} == {Rounding.DOWN}
    with pytest.raises(ArgumentError, match="did you mean 'DOWN'"):
        how.normalise("DOWM")
