"""What a stored winner is worth for an op as it is today."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..backends.request import Request
from ..core.device import Device
from ..core.errors import AutotuneError
from ..core.space import Config
from ..core.versions import version_of
from ..core.workload import Workload, doublings_apart, range_around
from ..definition.families import BUILT_IN
from ..definition.op import Op
from .files import parse_json, report_unusable
from .programs import Programs, installed_sources
from .winners import Winner, Winners

SOURCES = "sources.json"
"""Among shipped winners: the hash of the installed files with which each of them traces to its program."""
FAILS = "its template now fails"


def is_foreign(winner: Winner, op: Op) -> bool:
    """Whether it may be of another op with this name. A file that is not here may be this op's, moved or elsewhere."""
    if winner.origin is None:
        return winner.template not in (template.name for template in op.templates)
    return winner.origin != op.origin and (BUILT_IN in (winner.origin, op.origin) or Path(winner.origin).exists())


def ranked(winners: Winners, op: Op, workload: Workload, device: Device) -> list[Winner]:
    """Those that may serve a call: of its own range of sizes, and then of the nearest, the greater sizes first.

    A call that could have a kernel for its size alone is a miss outside the ranges that were tuned.
    """
    if workload.varies or not (sizes := workload.dynamic_sizes):
        return by_owner(winners, op, winners.find(workload, device))
    found = by_owner(winners, op, winners.in_all_ranges(workload, device))
    return sorted(found, key=lambda each: (doublings_apart(each.sizes, sizes), _is_below(each.sizes, sizes)))


def _is_below(timed: Mapping[str, int], sizes: Mapping[str, int]) -> bool:
    return any(range_around(size)[1] < sizes.get(name, 0) for name, size in timed.items())


def by_owner(winners: Winners, op: Op, found: Iterable[Winner]) -> list[Winner]:
    """The op's own winners, then those of its namesakes, which may have its program, then a shipped one."""
    return sorted(found, key=lambda each: (not winners.is_own(each), each.origin != op.origin))


def fits(winner: Winner, config: Config, op: Op, workload: Workload, device: Device) -> bool:
    """Whether the template may be handed this config of it. The file may have been edited, and TVM checks little."""
    template = op.template_of(config, device.kind)
    if template is None or template.generic or not template.serves(workload, device):
        return False
    knobs = template.branch(workload, device, {}, {}).knobs
    was_tuned = winner.is_of(workload)
    flaws = [
        f"its knob {name} cannot be {config[name]!r}"
        for name in knobs
        if name in config and not is_like(config[name], knobs[name])
    ]
    if winner.finalist(config) is None:  # no tuner wrote it
        flaws += [f"it has no knob {name}" for name in knobs if name not in config]
        flaws += [
            f"{config[name]!r} is no value of {name}"
            for name in knobs
            if config.get(name) not in knobs[name] and name in config
        ]
    if flaws and not is_foreign(winner, op) and config != op.default_config(workload, device):
        report_unusable(winner.path or Path(), flaws[0])
    with suppress(AutotuneError, TypeError, ValueError, ArithmeticError):  # from `valid`, on another op's config
        is_accepted = not flaws and op.accepts(config, workload, device, was_tuned)
        return is_accepted or config == op.default_config(workload, device)  # last, since it may run a cost model
    return False


def is_like(value: object, declared: Sequence[object]) -> bool:
    """A manifest may add values to a knob, but only of the types that it has."""
    kinds = set(map(type, declared))
    return type(value) in kinds or (type(value) is int and float in kinds)


def staleness(winner: Winner, request: Request, programs: Programs) -> str | None:
    """Why one of its configs, the request's, is only a hint.

    One whose program is not recorded is no less current, but has no proof: it is checked before it serves.
    """
    if winner.versions.get("tilelang") != version_of("tilelang"):
        return f"it was tuned with TileLang {winner.versions.get('tilelang')}"
    if not fits(winner, request.config, request.op, request.workload, request.device):
        return "its config is not valid here"
    recorded = (winner.finalist(request.config) or {}).get("program")
    if recorded is None:
        return "it is of another op with this name" if is_foreign(winner, request.op) else None
    if request.template.is_built_in and winner.path and _is_vouched_for(winner.path.parents[2]):
        programs.assume(request, recorded)
    try:
        return None if programs.of(request).program == recorded else "its program has changed"
    except AutotuneError as error:
        return f"{FAILS}: {error}"


@cache
def _is_vouched_for(folder: Path) -> bool:
    with suppress(OSError, ValueError, KeyError):
        return parse_json((folder / SOURCES).read_bytes())["sources"] == installed_sources()
    return False
