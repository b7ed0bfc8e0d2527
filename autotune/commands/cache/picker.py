"""Tuned configs, and two functions that pick one. `autotune cache export --python` wrote this file.

`config("my_op", x=x, causal=True)` gives the winner of that call, or raises `LookupError`. `nearest` gives that of the
closest sizes, which nothing has checked on these.

Arguments go by their names in the op. A tensor may be given as its shape. Those that are left out match anything.
Both functions read the whole table, so keep what they return where a call has to be quick.
"""

from __future__ import annotations

import copy
import math
import sys
from typing import Any

__all__ = ["WINNERS", "config", "nearest"]

# By op. A dimension that is a name is dynamic: `ranges` has the least and the greatest size that the entry is for.
WINNERS: dict[str, list[dict[str, Any]]] = {}


def config(op: str, /, *, device: str | None = None, **arguments: Any) -> dict[str, Any]:
    """The config that won on these arguments.

    `device` is `cpu`, `cuda`, an architecture or a part of a name, such as `h100`. By default it is the tensors'.
    """
    return _pick(op, device, arguments, False)


def nearest(op: str, /, *, device: str | None = None, **arguments: Any) -> dict[str, Any]:
    """As `config`, but sizes may differ, and so may the model of device. The caller must see that it is valid."""
    return _pick(op, device, arguments, True)


def _pick(op: str, device: str | None, arguments: dict[str, Any], may_differ: bool) -> dict[str, Any]:
    if op not in WINNERS:
        raise LookupError(f"there is no winner of {op!r}; known: {', '.join(WINNERS)}")
    known = {name for entry in WINNERS[op] for part in ("tensors", "statics", "scalars") for name in entry[part]}
    if unknown := sorted(arguments.keys() - known):
        raise TypeError(f"{op} has no argument {unknown[0]!r}; known: {', '.join(sorted(known))}")
    kind, wanted = _device(device, arguments)
    entries = [entry for entry in WINNERS[op] if kind in (None, entry["device"]["kind"])]
    own = [entry for entry in entries if _is_called(entry["device"], wanted)]
    for group in (own, entries) if may_differ else (own,):
        distances = [_distance(entry, arguments, may_differ) for entry in group]
        if (least := min(distances, default=math.inf)) < math.inf:
            closest = [entry for entry, distance in zip(group, distances, strict=True) if distance == least]
            return copy.deepcopy(_only_config(op, closest, arguments, bool(wanted)))
    given = ", ".join(f"{name}={_plain(getattr(value, 'shape', value))!r}" for name, value in arguments.items())
    raise LookupError(f"{op}({given}) has no winner{f' on {wanted}' if wanted else ''}")


def _device(device: str | None, arguments: dict[str, Any]) -> tuple[str | None, str]:
    """Its kind if that is known, and its name."""
    place = next((value.device for value in arguments.values() if hasattr(value, "is_cuda")), None)
    if device is not None or place is None:
        name = str(device or "").lower().partition(":")[0]
        return name if name in ("cpu", "cuda") else None, name
    return place.type, sys.modules["torch"].cuda.get_device_name(place).lower() if place.type == "cuda" else place.type


def _is_called(device: dict[str, Any], name: str) -> bool:
    if name in (device["kind"], device["arch"], device["arch"].removesuffix("a")):
        return True
    return name in device["name"] or name in device["model"].lower()


def _distance(entry: dict[str, Any], arguments: dict[str, Any], may_differ: bool) -> float:
    """In doublings of sizes. It is infinite if anything else differs."""
    total = 0.0
    for name, value in arguments.items():
        if name in entry["statics"] and (tuned := _plain(entry["statics"][name])) != (given := _plain(value)):
            if type(given) is not int or type(tuned) is not int:
                return math.inf
            total += _doublings(given, tuned, tuned)  # a kernel may be told its sizes as numbers
        elif name in entry["tensors"]:
            total += _tensor_distance(entry["tensors"][name], entry["ranges"], value)
    return total if may_differ or not total else math.inf


def _tensor_distance(tuned: dict[str, Any] | None, ranges: dict[str, Any], value: Any) -> float:
    if tuned is None or value is None:
        return 0 if tuned is value else math.inf
    shape = tuple(getattr(value, "shape", value))
    dtype = str(getattr(value, "dtype", tuned["dtype"])).removeprefix("torch.")
    if (len(shape), dtype) != (len(tuned["shape"]), tuned["dtype"]):
        return math.inf
    limits = [ranges[size] if isinstance(size, str) else (size, size) for size in tuned["shape"]]
    total = sum(_doublings(size, *limit) for size, limit in zip(shape, limits, strict=True))
    return total + (not _has_layout(value, shape, tuned))


def _has_layout(value: Any, shape: tuple[int, ...], tuned: dict[str, Any]) -> bool:
    """A bare shape stands for a contiguous, aligned tensor."""
    if not hasattr(value, "is_cuda"):
        return "strides" not in tuned and "align" not in tuned
    address = value.data_ptr() | 16
    if address & -address != tuned.get("align", 16):
        return False
    if "strides" not in tuned:
        return value.is_contiguous()
    return all(size == 1 or a == b for size, a, b in zip(shape, value.stride(), tuned["strides"], strict=True))


def _doublings(size: int, least: int, greatest: int) -> float:
    closest = min(max(size, least), greatest)
    return math.log2(1 + abs(size - closest) / max(min(abs(size), abs(closest)), 1))


def _only_config(op: str, entries: list[dict[str, Any]], arguments: dict[str, Any], has_device: bool) -> Any:
    """Of entries that are equally close. What the caller has left out must not decide between them."""
    first = entries[0]
    for other in (entry for entry in entries if entry["config"] != first["config"]):
        names = [] if has_device or other["device"] == first["device"] else ["device"]
        names += [name for name in first["statics"] if first["statics"][name] != other["statics"].get(name)]
        names += [name for name in first["tensors"] if first["tensors"][name] != other["tensors"].get(name)]
        names = [name for name in names if name not in arguments]
        for name, value in arguments.items():
            dtypes = {(entry["tensors"].get(name) or {}).get("dtype") for entry in (first, other)}
            names += [f"{name} as a tensor"] * (len(dtypes) > 1 and not hasattr(value, "dtype"))
        if names:
            raise LookupError(f"several winners of {op} fit; give {' or '.join(names)}")
    return first["config"]


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value if value is None or isinstance(value, int | float) else str(value).removeprefix("torch.")
