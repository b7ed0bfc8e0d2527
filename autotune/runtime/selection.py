"""Decides what serves a workload. It reads the store, and builds and runs nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ..definition.calling import evaluate
from ..definition.op import Op
from ..definition.tolerance import tightened, tolerances
from ..device import Device
from ..errors import NotTunedError, UnsupportedError
from ..space import Config, config_key
from ..store.winners import Winner, Winners
from ..workload import Workload
from .settings import Settings

# Two doublings. A far shape's winner can be half as fast as the default, and a user did not choose the shipped shapes.
_SHIPPED_REACH = 2.0


@dataclass(frozen=True)
class Choice:
    """What serves a call. `source` is `exact`, `nearest`, `default` or `torch`."""

    source: str
    config: Config | None
    reason: str
    past_limit: bool = field(default=False, repr=False)


def summarise(workload: Workload) -> str:
    tensors = (f"{name}: {spec.dtype}{list(spec.shape)}" for name, spec in workload.present.items())
    return f"{workload.op}({', '.join([*tensors, *(f'{name}={value}' for name, value in workload.statics.items())])})"


def torch_or_raise(settings: Settings, reason: str) -> Choice:
    if not settings.allow_torch:
        raise UnsupportedError(f"{reason}, and allow_torch is False")
    return Choice("torch", None, reason)


def choices(
    op: Op, workload: Workload, device: Device, settings: Settings, on_miss: str, refusal: str | None = None
) -> Iterator[Choice]:
    """The choice, and then what to try if its kernel cannot be built. Under `tune`, a miss yields nothing.

    `refusal` says why a miss may not build a kernel of its own.
    """
    if not op.serving(workload, device):
        yield torch_or_raise(settings, f"no {device.kind} template covers {summarise(workload)}")
        return
    winners = Winners(settings.cache_dir)
    miss, doubted = f"{summarise(workload)} has no winner on {device.name}", set()
    for winner in winners.find(workload, device):
        if tightened(tolerances(op, workload), winner.tolerances):
            miss = f"the winner of {summarise(workload)} was checked with a looser tolerance"
            doubted.add(config_key(winner.config))
        elif stale := winner.staleness(op, device.kind):
            miss = f"the winner of {summarise(workload)} is only a hint, since {stale}"
        elif not settings.allow_grid_barriers and not winner.has_current_runner_up(op, device.kind):
            miss = f"the winner of {summarise(workload)} has a grid barrier, and no runner-up that is up to date"
        else:
            yield _exact(winner, settings)
            return
    if on_miss == "tune":
        return
    if on_miss == "error":
        raise NotTunedError(f"{miss}; tune it, or choose another on_miss")
    if on_miss == "torch":
        yield torch_or_raise(settings, f"{miss}; on_miss is 'torch'")
        return
    if on_miss == "nearest" and settings.allow_torch and _loses_untuned(op, workload, device):
        yield Choice("torch", None, f"{miss}, and an untuned kernel would likely be slower than PyTorch's")
        return
    if refusal:
        yield replace(_past_limit(op, workload, device, settings, refusal), past_limit=True)
        return
    if on_miss == "nearest":
        for _, winner in winners.nearest(workload, device, _SHIPPED_REACH):
            config = _allowed(winner, settings)
            if config is not None and config_key(config) not in doubted and op.accepts(config, workload, device):
                shape = next(iter(winner.workload["tensors"].values()))["shape"]
                yield Choice("nearest", config, f"{miss}; this config won at {shape} on {winner.device['name']}")
                break
    if (default := op.default_config(workload, device)) is not None:
        yield Choice("default", default, f"{miss}; this is the template's default")
    else:
        yield torch_or_raise(settings, f"no config is valid for {summarise(workload)}")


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


def _exact(winner: Winner, settings: Settings) -> Choice:
    config = _allowed(winner, settings)
    time_us, rank = winner.time_us, ""
    if config != winner.config:
        time_us = next(each["time_us"] for each in winner.finalists if each["config"] == config)
        rank = ", the runner-up, since grid barriers are off"
    if settings.allow_torch and winner.torch_us is not None and winner.torch_us < time_us:
        return Choice(
            "torch", config, f"PyTorch measured {winner.torch_us:.2f} µs, and the best config {time_us:.2f} µs"
        )
    return Choice("exact", config, f"tuned on {winner.tuned_at}: {time_us:.2f} µs{rank}")
