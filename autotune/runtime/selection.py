"""Decides what serves a workload. It reads the store, and builds and runs nothing."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from ..backends.request import Request
from ..core.device import Device
from ..core.errors import AutotuneError, NotTunedError, UnsupportedError
from ..core.space import Config
from ..core.workload import Workload
from ..definition.calling import evaluate
from ..definition.op import Op
from ..definition.tolerance import tightened, tolerances
from ..store.programs import Programs
from ..store.validity import fits, ranked, staleness
from ..store.winners import Winner, Winners
from .build_limit import BuildLimit
from .costs import Comparison, with_backward
from .evidence import Evidence
from .gradients import backward_workloads
from .settings import Settings

# Two doublings. A far shape's winner can be half as fast as the default, and a user did not choose the shipped shapes.
_SHIPPED_REACH = 2.0
_NEIGHBOURS, _OTHERS = 2, 3  # configs that are tried before and after the defaults; each costs a build


@dataclass(frozen=True)
class Choice:
    """What serves a call. `source` is `exact`, `nearest`, `default` or `torch`."""

    source: str
    config: Config | None
    reason: str
    past_limit: bool = field(default=False, repr=False)
    winner: Winner | None = field(default=None, repr=False, compare=False)
    ranged: Workload | None = field(default=None, repr=False, compare=False)  # if its kernel is for a range of sizes
    comparison: Comparison | None = field(default=None, repr=False, compare=False)  # the winner's times

    def request(self, op: Op, workload: Workload, device: Device) -> Request:
        return Request.of(op, self.ranged or workload, self.config or {}, device)


def summarise(workload: Workload) -> str:
    tensors = (f"{name}: {spec.dtype}{list(spec.shape)}" for name, spec in workload.present.items())
    return f"{workload.op}({', '.join([*tensors, *(f'{name}={value}' for name, value in workload.statics.items())])})"


def torch_or_raise(settings: Settings, reason: str) -> Choice:
    if not settings.allow_torch:
        raise UnsupportedError(f"{reason}, and allow_torch is False")
    return Choice("torch", None, reason)


def choices(
    op: Op,
    workload: Workload,
    device: Device,
    settings: Settings,
    on_miss: str,
    limit: BuildLimit | None = None,
    evidence: Evidence | None = None,
) -> Iterator[Choice]:
    """The choice, and then what to try if its kernel cannot be built or fails its check.

    The last is PyTorch, unless `on_miss` is `tune`. `limit` knows what earlier misses have built.
    """
    evidence = evidence or Evidence(op, settings.cache_dir)
    causes: dict[Hashable, str] = {}  # by request
    for choice in _candidates(op, workload, device, settings, on_miss, limit or BuildLimit(), evidence):
        if choice.config is None or choice.source == "torch":
            yield replace(choice, reason=choice.reason + _listed(causes.values()))
            return
        if (request := choice.request(op, workload, device)).name in causes:
            continue
        if not (cause := evidence.against(request, choice.winner)):
            yield replace(choice, reason=choice.reason + _listed(causes.values()))
            cause = evidence.against(request, choice.winner) or "it cannot be built"
        causes[request.name] = f"{choice.config} is passed over, since {cause}"
    if on_miss != "tune":
        failure = "no config can serve" if causes else "no config is valid for"
        yield torch_or_raise(settings, f"{failure} {summarise(workload)}{_listed(causes.values())}")


def _listed(causes: Iterable[str]) -> str:
    return "".join(f"; {cause}" for cause in causes)


def _candidates(
    op: Op,
    workload: Workload,
    device: Device,
    settings: Settings,
    on_miss: str,
    limit: BuildLimit,
    evidence: Evidence,
) -> Iterator[Choice]:
    if not op.serving(workload, device):
        yield torch_or_raise(settings, f"no {device.kind} template covers {summarise(workload)}")
    winners, miss = Winners(settings.cache_dir), f"{summarise(workload)} has no winner on {device.name}"
    programs = evidence.binaries.programs
    for served, winner in _winners(winners, op, workload, device):
        if not (doubt := _doubt(winner, op, served, device, settings, programs)):
            yield _for(served, workload, _exact(winner, op, workload, device, settings, programs))
        miss = f"the winner of {summarise(workload)} {doubt or 'cannot serve'}"
    if on_miss == "tune":
        return
    if on_miss == "error":
        raise NotTunedError(f"{miss}; tune it, or choose another on_miss")
    if on_miss == "torch":
        yield torch_or_raise(settings, f"{miss}; on_miss is 'torch'")
    if on_miss == "nearest" and settings.allow_torch and _loses_untuned(op, workload, device):
        yield Choice("torch", None, f"{miss}, and an untuned kernel would likely be slower than PyTorch's")
    if (missed := missed_as(op, workload, device, limit, evidence)) is not workload:
        yield from (_for(missed, workload, each) for each in _untuned(op, missed, device, settings, on_miss, miss))
    if refusal := limit.refusal(workload, device.kind):
        yield replace(_past_limit(op, workload, device, settings, refusal), past_limit=True)
    else:
        yield from _untuned(op, workload, device, settings, on_miss, miss)


def missed_as(op: Op, workload: Workload, device: Device, limit: BuildLimit, evidence: Evidence) -> Workload:
    """What a miss builds or tunes a kernel for: its own sizes, or their range once they are known to vary."""
    if (varied := op.varied(workload)) is None or limit.refusal(varied, device.kind):
        return workload
    is_known = limit.is_varying(varied, device.kind) or limit.refusal(workload, device.kind)
    if not (is_known or Winners(evidence.cache_dir).in_all_ranges(varied, device)):
        return workload
    needs_values = evidence.kept(varied, device) != "none"  # a call's, which come in one size
    return varied if op.serving(varied, device) and not needs_values else workload


def _winners(winners: Winners, op: Op, workload: Workload, device: Device) -> Iterator[tuple[Workload, Winner]]:
    """The workload's own, and then those of its range of sizes."""
    yield from ((workload, each) for each in ranked(winners, op, workload, device))
    if varied := op.varied(workload):
        yield from ((varied, each) for each in ranked(winners, op, varied, device))


def _for(served: Workload, called: Workload, choice: Choice) -> Choice:
    if served is called:
        return choice
    sizes = ", ".join(f"{name} from {least} to {greatest}" for name, (least, greatest) in served.ranges.items())
    return replace(choice, reason=f"{choice.reason}, for {sizes}", ranged=served)


def _untuned(
    op: Op, workload: Workload, device: Device, settings: Settings, on_miss: str, miss: str
) -> Iterator[Choice]:
    if on_miss == "nearest":
        yield from islice(_nearest(op, workload, device, settings, miss), _NEIGHBOURS)
    for default in op.default_configs(workload.for_any_size(), device):  # which may then suit several ranges
        yield Choice("default", default, f"{miss}; this is the template's default")
    for config in islice(op.space(workload, device), _OTHERS):
        yield Choice("default", config, f"{miss}; this is the next config of its space")


def _doubt(
    winner: Winner, op: Op, workload: Workload, device: Device, settings: Settings, programs: Programs
) -> str | None:
    """What keeps it from serving as the workload's own."""
    if (config := _allowed(winner, settings)) is None:
        return "has a grid barrier, and no runner-up"
    if stale := staleness(winner, Request.of(op, workload, config, device), programs):
        return f"is only a hint, since {stale}"
    if winner.program is not None and tightened(tolerances(op, workload), winner.tolerances):
        return "was checked with a looser tolerance"
    return None


def _nearest(op: Op, workload: Workload, device: Device, settings: Settings, miss: str) -> Iterator[Choice]:
    seen, winners = [], Winners(settings.cache_dir)
    needs_same_sizes = not workload.varies and _trusts_default(op, workload, device)
    for _, winner in winners.nearest(workload, device, _SHIPPED_REACH):
        if workload.varies and not (winner.sizes or winners.is_own(winner)):  # each range would build another kernel
            continue
        if needs_same_sizes and not _has_sizes(winner, workload):
            continue
        config = _allowed(winner, settings)
        if config is not None and config not in seen and fits(winner, config, op, workload, device):
            seen.append(config)
            shape = [winner.sizes.get(size, size) for size in next(iter(winner.workload["tensors"].values()))["shape"]]
            yield Choice("nearest", config, f"{miss}; this config won at {shape} on {winner.device['name']}")


def _trusts_default(op: Op, workload: Workload, device: Device) -> bool:
    if not any(each.trust_default for each in op.templates_for(device.kind)):
        return False
    default = op.default_config(workload, device)
    return bool(default and (template := op.template_of(default, device.kind)) and template.trust_default)


def _has_sizes(winner: Winner, workload: Workload) -> bool:
    tuned = winner.workload["tensors"]
    return all(tuned[name]["shape"] == list(spec.shape) for name, spec in workload.present.items() if name in tuned)


def _loses_untuned(op: Op, workload: Workload, device: Device) -> bool:
    return bool(evaluate(op.torch_if_untuned, {**op.facts(workload), "device": device}))


def _allowed(winner: Winner, settings: Settings) -> Config | None:
    return winner.config if settings.allow_grid_barriers else winner.runner_up


def _past_limit(op: Op, workload: Workload, device: Device, settings: Settings, refusal: str) -> Choice:
    generic = next(op.default_configs(workload, device, generic=True), None)
    # On a CPU, TileLang can seldom prove that a loop of unknown length may use several threads.
    if generic is None or (device.kind == "cpu" and settings.allow_torch):
        return torch_or_raise(settings, f"{refusal}, which is the limit")
    return Choice("default", generic, f"{refusal}, so this is its kernel for any shape")


def _exact(
    winner: Winner, op: Op, workload: Workload, device: Device, settings: Settings, programs: Programs
) -> Choice:
    config = _allowed(winner, settings) or {}
    comparison = Comparison.of(winner, config, device.kind) if settings.allow_torch else None
    if comparison:
        passes = ""
        if backward := [_expected(*each, device, settings, programs) for each in backward_calls(op, workload)]:
            in_python = not (op.pure_backward and settings.allow_native)
            comparison, passes = with_backward(comparison, backward, device.kind, in_python), "with the backward pass, "
        if loss := comparison.loss():
            return Choice("torch", config, passes + loss)
    rank = "" if config == winner.config else ", the runner-up, since grid barriers are off"
    reason = f"tuned on {winner.tuned_at}: {winner.time_of(config):.2f} µs{rank}"
    return Choice("exact", config, reason, winner=winner, comparison=comparison)


def backward_calls(op: Op, workload: Workload, in_graph: bool = False) -> list[tuple[Op, Workload]]:
    """The calls of ops that this call's backward pass will make, as far as that can be told."""
    if workload.requires_grad:
        with suppress(AutotuneError):
            return backward_workloads(op, workload, workload.requires_grad, in_graph=in_graph)
    return []


def _expected(op: Op, workload: Workload, device: Device, settings: Settings, programs: Programs) -> Comparison | bool:
    """A backward op's times; or, if it has none, whether PyTorch will serve it."""
    for served, winner in _winners(Winners(settings.cache_dir), op, workload, device):
        if not _doubt(winner, op, served, device, settings, programs):
            return Comparison.of(winner, _allowed(winner, settings) or {}, device.kind) or False
    if settings.on_miss == "torch" or not op.serving(workload, device):
        return True
    return settings.on_miss == "nearest" and _loses_untuned(op, workload, device)
