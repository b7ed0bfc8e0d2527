"""Finds what a function does that no proxy can observe, such as `is` and `try`, and the names that it uses.

The bytecode is read because the source may be missing, or may have been edited since it was imported.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

from .report import Declined

_UNOBSERVABLE = {
    "assigns an attribute": ("STORE_ATTR", "DELETE_ATTR"),
    "assigns a global": ("STORE_GLOBAL", "DELETE_GLOBAL"),
    "has a `with` or `try` block": ("SETUP_WITH", "SETUP_FINALLY", "PUSH_EXC_INFO"),
    "has a `match` statement": ("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"),
    "imports a module": ("IMPORT_NAME",),
    "defines a class": ("LOAD_BUILD_CLASS",),
}
_REASONS = {opname: reason for reason, opnames in _UNOBSERVABLE.items() for opname in opnames}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of its lambdas and comprehensions too."""
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@lru_cache(maxsize=1024)
def check(code: CodeType) -> None:
    if code.co_flags & inspect.CO_GENERATOR:
        raise Declined(f"{code.co_name} is a generator")
    for each in _instructions(code):
        if each.opname in _REASONS:
            raise Declined(f"{code.co_name} {_REASONS[each.opname]}")
        if each.opname in ("STORE_DEREF", "DELETE_DEREF") and each.argval in code.co_freevars:
            raise Declined(f"{code.co_name} assigns a nonlocal")
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval.startswith("__"):
            raise Declined(f"{code.co_name} reads {each.argval}")
    if _compares_identities(code):
        raise Declined(f"{code.co_name} compares objects with `is`")


def _compares_identities(code: CodeType) -> bool:
    """With anything but None."""
    return any(
        each.opname == "IS_OP" and (each.is_jump_target or (last.opname, last.argval) != ("LOAD_CONST", None))
        for last, each in pairwise(_instructions(code))
    )


def goes_above_own_type(code: CodeType) -> bool:
    """As `super(type(self), self)` and `super(self.__class__, self)` do, which in a subclass never end."""
    if "super" not in code.co_names:
        return False
    names = [each.argval for each in _instructions(code) if each.opname.startswith("LOAD_")]
    triples = zip(names, names[1:], names[2:], strict=False)
    own = code.co_varnames[:1]
    return any(
        first == "super" and (second == "type" or (second, third) == (*own, "__class__"))
        for first, second, third in triples
    )


def reads_own_forward(code: CodeType) -> bool:
    """As in `type(self).forward is ...`, by which a wrapper asks whether a subclass has overridden it."""
    names = [each.argval for each in _instructions(code) if each.opname.startswith("LOAD_")]
    return any(names[at : at + 3] == ["type", *code.co_varnames[:1], "forward"] for at in range(len(names)))


@lru_cache(maxsize=1024)
def tests_for_none(code: CodeType, apart_from_arguments: bool) -> bool:
    """An argument counts as one only if its name is never assigned to."""
    own = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    stored = [each.argval for each in own if each.opname.startswith("STORE_FAST")]
    arguments = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] * apart_from_arguments)
    arguments -= {name for each in stored for name in (each if isinstance(each, tuple) else [each])}
    for index, each in enumerate(own):
        if each.opname == "IS_OP" or each.opname.endswith("_NONE"):
            load, *rest = own[index - 1 - (each.opname == "IS_OP") : index + 1]
            is_argument = load.opname.startswith("LOAD_FAST") and load.argval in arguments
            if not is_argument or any(step.is_jump_target for step in rest):
                return True
    return any(tests_for_none(each, False) for each in code.co_consts if isinstance(each, CodeType))


@lru_cache(maxsize=1024)
def needs_own_globals(code: CodeType) -> bool:
    """Whether it could notice a stand-in for its globals or for one of their values, or could hand them on."""
    inner = (each.co_name for each in code.co_consts if isinstance(each, CodeType))
    return (
        any(not name.endswith(("comp>", "<genexpr>")) for name in inner)
        or any(each.opname in _UNOBSERVABLE["assigns a global"] for each in _instructions(code))
        or any((name,) in dotted_names(code) for name in ("globals", "eval", "exec"))
        or _compares_identities(code)
    )


@lru_cache(maxsize=1024)
def dotted_names(code: CodeType) -> frozenset[tuple[str, ...]]:
    """As `("torch", "nn", "functional", "linear")`. The first is empty unless it is a global or a nonlocal."""
    names: list[list[str]] = [[]]
    for each in _instructions(code):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            names[-1].append(each.argval)
        else:
            names.append([each.argval if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else ""])
    return frozenset(tuple(name) for name in names if any(name))


def unpacked_count(frame: FrameType) -> int | None:
    """How many names the frame is assigning to, if it is in the middle of `a, b = value`."""
    current = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti][-1]
    return current.argval if current.opname == "UNPACK_SEQUENCE" else None
