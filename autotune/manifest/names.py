"""Names workloads that have no row, and tells apart those of one name, for every command."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..core.workload import FULL_ALIGNMENT, channels_last_strides, dtype_name, key_of
from .sweeps import SIZES


@dataclass(frozen=True)
class Named:
    name: str
    workload: Mapping[str, Any]  # as JSON
    circumstances: Mapping[str, Any] = field(default_factory=dict)  # for kernels that differ only in their code


def name_of(workload: Mapping[str, Any], sizes: Mapping[str, int]) -> str:
    """The first tensor, the flags that are on, and the ranges of the dynamic `sizes`. It need not be unique."""
    first, ranges = next(iter(workload["tensors"].values())), workload.get("ranges", {})
    shape = as_text([sizes.get(size, size) if ranges else size for size in first["shape"]])
    flags = [name for name, value in workload["statics"].items() if value is True]
    spans = [f"{name}-{least}" + f"..{most}" * (most != least) for name, (least, most) in ranges.items()]
    return "-".join([shape, first["dtype"], *["strided"] * ("strides" in first), *flags, *spans])


def told_apart(workloads: Sequence[Named]) -> list[str]:
    """Different workloads of one op and name each gain what they differ in. Their order does not matter."""
    keys = [key_of(each.workload) for each in workloads]
    groups: defaultdict[tuple[str, str], dict[str, Named]] = defaultdict(dict)
    for key, each in zip(keys, workloads, strict=True):
        groups[each.workload["op"], each.name].setdefault(key, each)
    endings = {
        (name, key): ending
        for (_, name), group in groups.items()
        if len(group) > 1
        for key, ending in _endings({key: _facts(each, key) for key, each in group.items()}).items()
    }
    return [each.name + endings.get((each.name, key), "") for key, each in zip(keys, workloads, strict=True)]


Facts = dict[tuple[int, str], str]
"""Each fact's text, by its rank and subject. Those of a lower rank say more to a reader."""


def _facts(named: Named, key: str) -> Facts:
    facts = {(1, name): part(name, value) for name, value in named.workload["statics"].items()}
    for name, spec in named.workload["tensors"].items():
        facts[0, name] = f"{name}-{as_text(spec['shape'])}"
        facts[2, name] = f"{name}-{spec['dtype']}"
        facts[3, name] = _layout(name, spec)
        facts[4, name] = f"{name}_align-{spec.get('align', FULL_ALIGNMENT)}"
    facts |= {(5, name): part(name, value) for name, value in named.circumstances.items()}
    return facts | {(6, ""): key[:6]}


def _layout(name: str, spec: Mapping[str, Any]) -> str:
    shape, strides = spec["shape"], spec.get("strides")
    if strides is None:
        return f"{name}-contiguous"
    is_image = len(shape) in (4, 5) and all(type(size) is int for size in shape)
    if is_image and tuple(strides) == channels_last_strides(shape):
        return f"{name}-channels-last"
    return f"{name}_strides-{as_text(strides)}"


def _endings(group: Mapping[str, Facts]) -> dict[str, str]:
    """The first fact in which they differ, and so on among those that share it."""
    places = sorted((fact[0], place, fact[1]) for facts in group.values() for place, fact in enumerate(facts))
    for rank, subject in dict.fromkeys((rank, subject) for rank, _, subject in places):
        alike: defaultdict[str, dict[str, Facts]] = defaultdict(dict)
        for key, facts in group.items():
            alike[facts.get((rank, subject), f"no-{subject}")][key] = facts
        if len(alike) > 1:
            return {key: f"-{text}{rest}" for text, some in alike.items() for key, rest in _endings(some).items()}
    return dict.fromkeys(group, "")


def part(key: str, value: Any) -> str:
    name = key.removesuffix("_shape").removesuffix("_dtype") if key.endswith((*SIZES, "_dtype")) else key
    return name if value is True else f"no-{name}" if value is False or value is None else f"{name}-{as_text(value)}"


def as_text(value: Any) -> str:
    if type(value) is int:  # most are, and asking for a dtype is slow
        return str(value)
    if isinstance(value, list | tuple):
        return "x".join(map(as_text, value)) or "scalar"
    return dtype_name(value) if isinstance(value, torch.dtype) else str(value)
