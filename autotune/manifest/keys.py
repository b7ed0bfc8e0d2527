"""The keys of a manifest, each declared once. Loading and the JSON Schema both go by these declarations."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainValidator,
    StrictBool,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)

from ..core.device import KINDS
from ..core.errors import ArgumentError, suggest
from ..core.yamlvalues import as_list, as_words, shown, typed, whole
from ..definition.op import Op
from ..definition.signature import Argument
from . import spellings
from .options import TuningKeys
from .validation import Model

ALIGNMENTS = (1, 2, 4, 8, 16)
SINGULAR = {"dtype": "dtypes", "device": "devices"}

# A file's values arrive as text. The validators below read them; `json_schema_input_type` is what an editor accepts.
_KIND: Any = Literal[KINDS]
_DTYPE_NAMES: Any = Literal[(*spellings.COMMON_DTYPES, *spellings.SHORT_DTYPES)]
_OTHER_DTYPES = r"^(torch\.)?(half|[Bb]?[Ff]loat|double|u?int|long|short|bool|complex)([0-9]+\w*)?$"
_WRITTEN_DTYPE = _DTYPE_NAMES | Annotated[str, Field(pattern=_OTHER_DTYPES)]
_WRITTEN_SIZES = list[NonNegativeInt | str] | NonNegativeInt | str | None

Item = TypeVar("Item")
Words = Annotated[
    tuple[Item, ...],
    BeforeValidator(lambda value: tuple(word for word in as_words(value) if word not in (None, ""))),
    AfterValidator(lambda words: tuple(dict.fromkeys(words))),
]
Choice = Annotated[Item, BeforeValidator(spellings.choice)]
Text = Annotated[
    str, Field(max_length=1000), BeforeValidator(spellings.text, json_schema_input_type=str | float | bool | None)
]
Dtype = Annotated[str, PlainValidator(spellings.dtype, json_schema_input_type=_WRITTEN_DTYPE)]


class FileKeys(Model):
    """The keys at the top of a file that are not names of ops."""

    imports: tuple[str, ...] = Field((), description="Files or modules that define ops. This runs their code.")
    tuning: TuningKeys = Field(default_factory=TuningKeys)

    @field_validator("imports", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return tuple(filter(None, as_list(value)))

    @field_validator("tuning", mode="before")
    @classmethod
    def _with_numbers(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        blank = [key for key in TuningKeys.model_fields if value.get(key) is None]
        return {key: whole(each) for key, each in value.items() if key not in blank}


class RowKeys(Model, extra="ignore"):
    """The keys of a row that are about the row itself, and no argument of its op. The op is the context."""

    label: Text = Field("", description="Stands for the shapes in the id.")
    tags: Words[Text] = Field((), description="--tag selects by these.")
    dtypes: Annotated[Words[Dtype], AfterValidator(lambda names: names or ("float32",))] = Field(
        ("float32",), validation_alias=AliasChoices("dtypes", "dtype"), description="One workload for each."
    )
    devices: Words[Choice[_KIND]] = Field(
        (), validation_alias=AliasChoices("devices", "device"), description="The row is skipped on any other kind."
    )
    sweep: dict[str, Annotated[Any, Field(json_schema_extra={"minItems": 1})]] | None = Field(
        None, description="Lists of values for the row's keys and named sizes. The row stands for their cross product."
    )
    varies: Annotated[StrictBool, BeforeValidator(spellings.flag)] | None = Field(
        None, description="Whether it stands for the range of sizes around its own. By default, if it sweeps a range."
    )
    direction: Choice[Literal["forward", "backward", "both"]] = Field(
        "forward", description="backward stands for the workloads of the op's gradient."
    )
    requires_grad: Words[Text] | None = Field(
        None, description="The inputs that get a gradient. By default, all that can."
    )
    memory_format: Choice[Literal["contiguous", "channels_last"]] = Field(
        "contiguous", description="The layout of the 4-D and 5-D tensors."
    )
    inputs: str | None = Field(None, description="The generator of the data that is timed.")
    tensors: Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00]*$")] | None = Field(
        None, description="A safetensors file of the values to tune on, from this manifest's folder."
    )
    calls: Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(whole)] = Field(
        1, description="How often the program runs it."
    )
    also: dict[str, Any] | None = Field(
        None, description="By op, rows of equal calls. They take this row's dtypes, devices and tags."
    )

    @field_validator("requires_grad", mode="before")
    @classmethod
    def _all_or_none(cls, value: Any) -> Any:
        return None if typed(value) is True else () if typed(value) is False else value

    @field_validator("inputs", mode="before")
    @classmethod
    def _generator(cls, value: Any, info: ValidationInfo[Op]) -> Any:
        known = generators(info.context)
        if (name := value if value in known else spellings.choice(value)) not in known:
            raise ArgumentError(f"cannot be {shown(value)}; {suggest(name, known)}")
        return name


ROW_KEYS = (*RowKeys.model_fields, *SINGULAR)


def _key(read: Any, written: Any = Any, description: str | None = None) -> TypeAdapter[Any]:
    reader = PlainValidator(read, json_schema_input_type=written)
    return TypeAdapter(Annotated[Any, reader, Field(description=description)])


# Each follows a tensor's name, as in `x_shape`.
TENSOR_KEYS = {
    "shape": _key(spellings.shape, _WRITTEN_SIZES, "Sizes, or names from sweep. null leaves an optional tensor out."),
    "dtype": _key(spellings.dtype, _WRITTEN_DTYPE, "By default the row's dtype."),
    "strides": _key(spellings.sizes, _WRITTEN_SIZES, "In elements. By default the tensor is contiguous."),
    "align": _key(whole, Literal[ALIGNMENTS], "The alignment of the tensor's address, in bytes."),
}
_MODE: TypeAdapter[bool] = TypeAdapter(Annotated[StrictBool, BeforeValidator(spellings.flag)])
_FREE = _key(spellings.free_value)


def generators(op: Op) -> tuple[str, ...]:
    return tuple(op.inputs) or ("typical",)


@cache
def own_keys(op: Op) -> frozenset[str]:
    """Those of `RowKeys` that hold for this op: its plain argument of the same name comes first."""
    return frozenset(ROW_KEYS) - (set(op.names) - set(op.tensor_names))


@cache
def call_keys(op: Op) -> dict[str, Argument | None]:
    """Each key that describes a call, in the order of the signature, and the argument that it is about."""
    keys: dict[str, Argument | None] = {}
    for argument in op.arguments:
        keys[argument.name] = argument
        for key in TENSOR_KEYS if argument.kind == "tensor" else ():
            keys.setdefault(f"{argument.name}_{key}", argument)
    return keys | dict.fromkeys(op.modes)


def other_keys(op: Op) -> Sequence[str] | None:
    """The further keys that the op's `rows` callback takes, or None if it does not say."""
    return getattr(op.rows, "other_keys", None) if op.rows else ()


@cache
def type_of(op: Op, key: str) -> TypeAdapter[Any]:
    """How to read a key that describes a call. Any key may be one, since the `rows` callback may know it."""
    argument = call_keys(op).get(key)
    if argument is not None and argument.kind != "tensor":
        return _key(partial(spellings.argument_value, argument), _written(argument))
    if key in op.modes:
        return _MODE
    return TENSOR_KEYS.get(key.rpartition("_")[2], _FREE) if "_" in key else _FREE


def _written(argument: Argument) -> Any:
    name = argument.type or ""
    kind = {"bool": bool, "int": int, "float": float, "str": str}.get(name.removesuffix("[]"))
    if kind is None:
        return _WRITTEN_DTYPE if name == "ScalarType" else Any
    is_list = name.endswith("[]")
    is_text = is_list or argument.takes_text or kind is float  # an editor that follows YAML 1.1 reads 1e-5 as text
    return reduce(operator.or_, [kind, *[str] * is_text, *[list] * is_list, *[None] * argument.optional])
