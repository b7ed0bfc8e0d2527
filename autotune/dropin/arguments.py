"""Checks what a user tells TileLang's tuner, before any search, and spells configs so that they can be stored."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import tilelang
import torch
from tilelang.autotuner.param import CompileArgs

from ..core.device import Device, choose, describe
from ..core.errors import ArgumentError, DefinitionError, UnsupportedError, suggest
from ..core.space import Config, config_key
from ..definition import existing
from ..definition.knobs import spelled
from ..definition.op import STRATEGY

PASS_CONFIGS = "pass_configs"
RESERVED = (STRATEGY, "workload", "device")
_MOST_CONFIGS = 100_000
_BACKENDS = (None, "auto", "tvm_ffi", "cython", "nvrtc")  # they differ only in how a kernel is launched


def check_profile(profile: Any) -> None:
    """`profile` has the fields of TileLang's `ProfileArgs`."""
    for name in ("ref_prog", "supply_prog", "manual_check_prog"):
        if (value := getattr(profile, name)) is not None and not callable(value):
            raise ArgumentError(f"{name} must be a function, not {value!r}")
    for name in ("rtol", "atol", "max_mismatched_ratio", "timeout", "warmup", "rep"):
        most = 1 if name == "max_mismatched_ratio" else math.inf
        if not (isinstance(value := getattr(profile, name), Real) and 0 <= float(value) <= most):
            limits = "from 0 to 1" if most == 1 else "that is not negative"
            raise ArgumentError(f"{name} must be a number {limits}, not {value!r}")
    if not isinstance(profile.supply_type, tilelang.TensorSupplyType):
        raise ArgumentError(f"supply_type must be a tilelang.TensorSupplyType, not {profile.supply_type!r}")


def check_early_stop(early_stop: bool, factor: float) -> None:
    if early_stop and not factor >= 1:
        raise ArgumentError(f"early_stop_factor must be at least 1, not {factor!r}")


def device_for(compiling: CompileArgs, place: torch.device | None) -> Device:
    """The target's kind of device. `place` is where the call's tensors are, if it has any."""
    if compiling.execution_backend not in _BACKENDS:
        raise UnsupportedError(f"autotune cannot honour execution_backend={compiling.execution_backend!r}")
    if compiling.target_host is not None and not _is_plain_host(compiling.target_host):
        raise UnsupportedError(f"autotune cannot honour target_host={compiling.target_host!r}: it builds for this host")
    try:
        kind, capability = existing.target_of(compiling)
    except DefinitionError as error:
        raise UnsupportedError(f"autotune cannot honour target: {error}") from None
    if "cutedsl" in str(compiling.target):
        raise UnsupportedError("autotune cannot honour target='cutedsl': it builds CUDA C")
    device = describe(place) if place and kind in (None, place.type) else choose(kind)
    if capability not in (None, existing.capability(device.arch)):
        raise UnsupportedError(f"autotune cannot honour a target of sm_{capability}: this card is {device.arch}")
    return device


def _is_plain_host(host: Any) -> bool:
    """TileLang fills in one of these itself."""
    return getattr(getattr(host, "kind", None), "name", host) in ("c", "llvm")


def repeatable(configs: Any) -> Any:
    """A generator would be used up by the first call."""
    return list(itertools.islice(configs, _MOST_CONFIGS + 1)) if isinstance(configs, Iterator) else configs


def listed(configs: Any, function: Callable[..., Any]) -> list[Config]:
    """As their author wrote them. A mapping gives values by knob, and stands for all their combinations."""
    if isinstance(configs, Mapping):
        for name, values in configs.items():
            if isinstance(values, str) or not isinstance(values, Sequence):
                raise ArgumentError(f"configs: the knob {name} needs a list of values, not {values!r}")
        knobs = list(configs)
        configs = (dict(zip(knobs, values, strict=True)) for values in itertools.product(*configs.values()))
    if isinstance(configs, str) or not isinstance(configs, Iterable):
        raise ArgumentError(f"configs must be a list of dicts, or a function that gives one; not {configs!r}")
    found = list(itertools.islice(configs, _MOST_CONFIGS + 1))
    if not 0 < len(found) <= _MOST_CONFIGS:
        raise ArgumentError(f"configs has over {_MOST_CONFIGS:,} configs" if found else "configs has nothing to tune")
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for config in found:
        if not isinstance(config, Mapping):
            raise ArgumentError(f"each of configs must be a dict of knobs, not {config!r}")
        if not isinstance(config.get(PASS_CONFIGS) or {}, Mapping):
            raise ArgumentError(f"a config's pass_configs must be a dict, not {config[PASS_CONFIGS]!r}")
        for name in config:
            if not (name in parameters or name == PASS_CONFIGS or takes_any):
                cause = f"Unused keys in config: the kernel takes no {name!r}; {suggest(name, parameters)}"
                raise ArgumentError(cause + _tilelangs_cause(function))
    return list(map(dict, found))


def _tilelangs_cause(function: Callable[..., Any]) -> str:
    """TileLang refuses such a kernel before it reads the configs, and TileOPs looks for its words to skip tuning."""
    held = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    name = next((name for name, value in held.items() if not isinstance(value, int | float | str | None)), None)
    return f" (TileLang's own tuner refuses this kernel too, as {name} is not serializable)" if name else ""


def stored_forms(configs: Sequence[Config]) -> list[Config]:
    """As JSON. A value with no spelling of its own gets a number, which is safe since a winner names its program."""
    seen: dict[str, dict[str, list[Any]]] = {}

    def spelling(name: str, value: Any) -> Any:
        written = plain(value)
        alike = seen.setdefault(name, {}).setdefault(config_key({name: written}), [])
        if (place := next((at for at, each in enumerate(alike) if each is value or each == value), None)) is None:
            place = len(alike)
            alike.append(value)
        return f"{written} {place + 1}" if place else written

    return [
        {name + "_" * (name in RESERVED): spelling(name, value) for name, value in config.items()} for config in configs
    ]


def plain(value: Any) -> Any:
    if isinstance(value, tilelang.tvm.tirx.PrimExpr) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    with suppress(DefinitionError):
        return spelled(value)
    return type(value).__name__
