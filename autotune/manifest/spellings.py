"""The ways in which people write shapes, dtypes and arguments.

An `ArgumentError` raised here is the end of a sentence that starts with the key.
"""

from __future__ import annotations

import math
import re
import unicodedata
from typing import Any

import torch

from ..core.errors import ArgumentError, suggest
from ..core.workload import dtype_name
from ..core.yamlvalues import Bare, as_words, is_none, shown, typed, whole
from ..definition.signature import Argument
from .sweeps import split_sizes

MOST_DIMENSIONS = 64
SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
COMMON_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool")
_SYNONYMS = {"gpu": "cuda", "contiguous_format": "contiguous", "channels_last_3d": "channels_last"}


def shape(value: Any) -> tuple[int, ...]:
    numbers = sizes(value)
    if math.prod(filter(None, numbers)) >= 2**60:
        raise ArgumentError("has more elements than a tensor can hold")
    return numbers


def sizes(value: Any) -> tuple[int, ...]:
    parts = split_sizes(value)
    if len(parts) > MOST_DIMENSIONS:
        raise ArgumentError(f"is over the limit of {MOST_DIMENSIONS} dimensions")
    numbers = tuple(map(whole, parts))
    for number in numbers:
        if type(number) is int and 0 <= number < 2**63:
            continue
        fix = ""
        if isinstance(number, str) and number.isidentifier():
            fix = f"; to sweep {number}, add `sweep: {{{number}: [1, 2]}}`"
        elif isinstance(number, str) and re.fullmatch(r"0\d+", number):
            fix = "; write numbers with no leading zeros and no commas inside them"
        raise ArgumentError(f"must be a list of whole numbers, none negative, as in [8, 64]; not {shown(value)}{fix}")
    return numbers


def _folded(value: Any) -> str:
    """NFKC, because East Asian keyboards type letters and digits in full width."""
    return unicodedata.normalize("NFKC", value).strip().lower().removeprefix("torch.") if isinstance(value, str) else ""


def dtype(value: Any) -> str:
    name = _folded(value)
    found = value if isinstance(value, torch.dtype) else vars(torch).get(SHORT_DTYPES.get(name, name))
    if not isinstance(found, torch.dtype):
        raise ArgumentError(f"unknown dtype {shown(value)}; {suggest(name, COMMON_DTYPES)}")
    return dtype_name(found)


def choice(value: Any) -> Any:
    """One of a fixed set of words, in any case."""
    word = _folded(value).replace("-", "_")
    return _SYNONYMS.get(word, word) or value


def flag(value: Any) -> Any:
    return bool(found) if (found := typed(value)) in (0, 1) else value


def text(value: Any) -> Any:
    """Accents are typed as one character or as two, and must match either way."""
    return value if isinstance(value, list | dict) else unicodedata.normalize("NFC", str(value).strip())


def argument_value(argument: Argument, value: Any) -> Any:
    """Read by the argument's type: `no` is text for a `str`, and `"8"` a number for an `int`."""
    kind = (argument.type or "").removesuffix("[]")
    if isinstance(value, str) and kind != "str" and (argument.type != kind or isinstance(value, Bare)):
        value = _written_list(value)
    if argument.needs_list and not isinstance(value, list | tuple) and not is_none(value):
        value = [value]

    def read(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return tuple(map(read, part))
        if not isinstance(part, str) or kind == "str":
            return str(part) if isinstance(part, str) else typed(part)
        if is_none(part):
            return None
        if kind == "ScalarType" or part.startswith("torch."):
            return getattr(torch, dtype(part))
        if kind == "float" and part.lower().lstrip("+-") in ("inf", "nan"):
            return float(part)
        if argument.takes_text and part.isidentifier() and isinstance(typed(part), str):
            return str(part)
        return whole(part) if kind == "int" else typed(part, quoted_too=bool(kind))

    return argument.normalise(read(value))


def free_value(value: Any) -> Any:
    """The value of a key that only the op's `rows` callback knows."""
    return None if is_none(value) else typed(_written_list(value) if isinstance(value, str) else value)


def _written_list(text: str) -> Any:
    if re.fullmatch(r"\d+([xX\u00d7]\d+)+", text):
        return split_sizes(text)
    return as_words(Bare(text)) if re.fullmatch(r"\([^()]*\)", text) else text
