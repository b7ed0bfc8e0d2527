"""Keeps what TileLang makes of a built-in kernel's source, which it would parse, rewrite and compile at every trace.

That is a third of a trace's time. Users' kernels, and other processes than pytest's, are traced in the usual way.
"""

from dataclasses import replace
from types import CellType, FunctionType

from tilelang.language.eager import ast, builder, utils

from autotune.definition.families import BUILT_IN

_mutate = ast.mutate
_rewritten = {}


def _mutate_once(function):
    if not function.__module__.startswith(f"{BUILT_IN}."):
        return _mutate(function)
    outer = utils.get_func_nonlocals(function)
    if (key := (function.__module__, function.__code__, *outer)) not in _rewritten:
        _rewritten[key] = _mutate(function)
    code = _rewritten[key].gen.__code__
    closure = tuple(CellType(outer[name]) for name in code.co_freevars)
    return replace(_rewritten[key], gen=FunctionType(code, function.__globals__, closure=closure))


def keep_rewrites():
    ast.mutate = builder.mutate = _mutate_once
