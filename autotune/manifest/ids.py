"""Names workloads. An id follows from its own row, so other rows can come, go and move."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from ..core.workload import FULL_ALIGNMENT, Workload
from ..core.yamlvalues import is_none, typed
from ..definition.op import Op
from .keys import call_keys, own_keys
from .names import Named, as_text, part, told_apart
from .rows import Call, Row
from .sweeps import split_sizes


def id_of(op: Op, row: Row, call: Call, swept: dict[str, Any]) -> str:
    """The label or the shapes, the dtype, and then whatever else tells the workload from its neighbours."""
    settings, given = row.settings, row.given
    if settings.label:
        head = [settings.label]
        named = sorted(swept.keys() - own_keys(op))
        details = [part(key, given[key] if key in given else _dimension(swept[key])) for key in named]
    else:
        keys = _in_order(op, given)
        shapes = [key for key in keys if _leads(op, key, given[key])]
        head = [as_text(given[key]) for key in shapes] or [op.name]
        details = list(_departures(op, row, call, [key for key in keys if key not in shapes], swept))
    details += [part(key, call.workload.statics[key]) for key in call.varied]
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


def made_distinct(named: Sequence[tuple[str, Workload]]) -> Iterator[tuple[str, str]]:
    """Each one's id and alias. Where different workloads have one name, the alias ends in a part of the key."""
    counts = Counter((workload.op, name) for name, workload in named)
    places = [place for place, (name, workload) in enumerate(named) if counts[workload.op, name] > 1]
    ids, aliases = ([(workload.op, name) for name, workload in named] for _ in range(2))
    longer = told_apart([Named(named[place][0], named[place][1].to_json()) for place in places])
    for place, distinct in zip(places, longer, strict=True):
        name, workload = named[place]
        if distinct != name:
            ids[place], aliases[place] = (workload.op, distinct), (workload.op, f"{name}-{workload.key[:6]}")
    for unique, alias in zip(_numbered(ids), _numbered(aliases), strict=True):
        yield unique, alias * (alias != unique)


def _numbered(names: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Repeats of one workload."""
    taken, seen = set(names), Counter[tuple[str, str]]()
    for op, name in names:
        seen[op, name] += 1
        unique = name if seen[op, name] == 1 else f"{name}-{seen[op, name]}"
        while unique != name and (op, unique) in taken:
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
                yield part(key, value)
            continue
        if argument is not None and argument.kind == "static":
            default = argument.default
        else:
            default = call.dtype if key.endswith("_dtype") else FULL_ALIGNMENT if key.endswith("_align") else None
        usual = assumed.get(key, default) if key in known else default
        if as_text(value) != as_text(usual) and not (value is False and usual is None and key in known):
            yield part(key, value)


def _dimension(value: Any) -> Any:
    return None if is_none(value) else typed(split_sizes(value))
