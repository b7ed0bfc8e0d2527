"""Labels, numbers and configs as people read them."""

from __future__ import annotations

import math
import unicodedata

from .space import Config


def printable(text: str) -> str:
    """Control characters are spelt out, so that a label can neither drive a terminal nor start a new row."""
    if text.isprintable():
        return text
    return "".join(ascii(each)[1:-1] if _is_control(each) else each for each in text)


def _is_control(character: str) -> bool:
    reorders = "\u202a" <= character <= "\u202e" or "\u2066" <= character <= "\u2069"
    return reorders or unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")


def headline(message: str) -> str:
    """A failure's first line names the fault, and the others give the details."""
    return message.strip().partition("\n")[0]


def number(value: float | None, suffix: str = "") -> str:
    """At least three significant digits, but no more than four decimals."""
    if value is None:
        return ""
    decimals = min(max(2 - math.floor(math.log10(value)), 0), 4) if value > 0 else 0
    return f"{value:,.{decimals}f}{suffix}"


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.{2 if value < 100 else 0}f}x"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.{1 if share < 0.1 else 0}%}"


def describe_config(config: Config | None) -> str:
    return " ".join(f"{name}={value}" for name, value in (config or {}).items()).removeprefix("strategy=")
