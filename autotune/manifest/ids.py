"""Names workloads. An id follows from its own row, so other rows can come, go and move."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from ..core.workload import FULL_ALIGNMENT, Workload, dtype_name
from ..core.yamlvalues import is_none, typed
from ..definition.op import Op
from .keys import call_keys, own_keys
from .rows import Call, Row
from .sweeps import SIZES, split_sizes


def id_of(op: Op, row: Row, call: Call, swept: dict[str, Any]) -> str:
    """The label or the shapes, the dtype, and then whatever else tells the workload from its neighbours."""
    settings, given = row.settings, row.given
    if settings.label:
        head = [settings.label]
        named = sorted(swept.keys() - own_keys(op))
        details = [_part(key, given[key] if key in given else _dimension(swept[key])) for key in named]
    else:
        keys = _in_order(op, given)
        shapes = [key for key in keys if _leads(op, key, given[key])]
        head = [_text(given[key]) for key in shapes] or [op.name]
        details = list(_departures(op, row, call, [key for key in keys if key not in shapes], swept))
    details += [_part(key, call.workload.statics[key]) for key in call.varied]
    if settings.memory_format == "channels_last" and "channels-last" not in settings.label.replace("_", "-"):
        details.append("channels-last")
    if settings.inputs and ("inputs" in swept or not settings.label):
        details.append(settings.inputs)
    return "-".join([*head, call.dtype, *details])


def backward_id(forward_id: str, op: Op, calls: Sequence[tuple[Op, Workload]], index: int, needs: Sequence[str]) -> str:
    """`conv_backward` says by its name what it is for; a general op that a backward pass calls does not."""
    called = calls[index][0]
    parts = [forward_id]
    if not called.name.startswith(f"{op.name}_"):
        parts += ["backward"] if called is op else [op.name, "backward"]
    if needs:
        parts += ["grad", *sorted(needs)]
    if sum(other is called for other, _ in calls) > 1:
        parts.append(f"call{sum(other is called for other, _ in calls[: index + 1])}")
    return "-".join(parts)


def made_distinct(named: Sequence[tuple[str, Workload]]) -> Iterator[str]:
    """Different workloads of one name each gain a part of their key. Repeats of one workload are numbered."""
    counts = Counter((workload.op, name) for name, workload in named)
    keys: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for name, workload in named:
        if counts[workload.op, name] > 1:
            keys[workload.op, name].add(workload.key)
    seen: Counter[tuple[str, str]] = Counter()
    for name, workload in named:
        if len(keys.get((workload.op, name), ())) > 1:
            name = f"{name}-{workload.key[:6]}"
        seen[workload.op, name] += 1
        unique = name if seen[workload.op, name] == 1 else f"{name}-{seen[workload.op, name]}"
        while unique != name and (workload.op, unique) in counts:
            unique += "+"
        yield unique


def _in_order(op: Op, given: dict[str, Any]) -> list[str]:
    """The order in which a file has its keys must not matter."""
    known = call_keys(op)
    return sorted(given.keys() - known.keys()) + [key for key in known if key in given]


def _leads(op: Op, key: str, value: Any) -> bool:
    """Whether it is a shape that needs no name. Among several optional tensors, a shape alone does not tell which."""
    if not key.endswith("_shape") or value is None or key in op.names:
        return False
    argument = call_keys(op).get(key)
    if argument is None or not argument.optional:
        return True
    return sum(each.optional for each in op.arguments if each.kind == "tensor") == 1


def _departures(op: Op, row: Row, call: Call, keys: list[str], swept: dict[str, Any]) -> Iterator[str]:
    """The keys that say something other than what the op would assume first."""
    known = call_keys(op)
    assumed: dict[str, Any] = {}
    if op.rows and keys:
        least = {key: value for key, value in row.given.items() if key not in keys or key not in known}
        with suppress(Exception):  # the callback may need a key that was taken away
            assumed = op.rows({**least, "dtypes": call.dtype})[0]
    for key in keys:
        argument, value = known.get(key), row.given[key]
        if argument is not None and argument.kind == "scalar":
            if key in swept:
                yield _part(key, value)
            continue
        if argument is not None and argument.kind == "static":
            default = argument.default
        else:
            default = call.dtype if key.endswith("_dtype") else FULL_ALIGNMENT if key.endswith("_align") else None
        usual = assumed.get(key, default) if key in known else default
        if _text(value) != _text(usual) and not (value is False and usual is None and key in known):
            yield _part(key, value)


def _dimension(value: Any) -> Any:
    return None if is_none(value) else typed(split_sizes(value))


def _part(key: str, value: Any) -> str:
    name = key.removesuffix("_shape").removesuffix("_dtype") if key.endswith((*SIZES, "_dtype")) else key
    return name if value is True else f"no-{name}" if value is False or value is None else f"{name}-{_text(value)}"


def _text(value: Any) -> str:
    if type(value) is int:  # most are, and asking for a dtype is slow
        return str(value)
    if isinstance(value, list | tuple):
        return "x".join(map(_text, value)) or "scalar"
    return dtype_name(value) if isinstance(value, torch.dtype) else str(value)
