"""The device that a kernel is built and tuned for."""

from __future__ import annotations

import platform
import re
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .errors import ArgumentError, UnsupportedError, warn_once
from .workload import digest

KINDS = ("cuda", "cpu")
OLDEST_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Device:
    """A card or processor, and its limits. `units` counts a card's multiprocessors, or the threads of a CPU."""

    kind: str
    model: str
    units: int
    arch: str
    shared_bytes_per_block: int = 0
    shared_bytes_per_unit: int = 0
    threads_per_unit: int = 0
    registers_per_unit: int = 0
    l2_bytes: int = 0
    index: int = field(default=0, compare=False)
    uuid: str = field(default="cpu", compare=False)

    @property
    def torch(self) -> torch.device:
        return torch.device("cuda", self.index) if self.kind == "cuda" else torch.device("cpu")

    @property
    def name(self) -> str:
        """The identity that winners are stored under; safe as a folder name."""
        model = re.sub(r"[^a-z0-9]+", "-", re.sub(r"\((r|tm)\)", "", self.model.lower())).strip("-")
        return f"{model}-{self.units}{'sm' if self.kind == 'cuda' else 't'}"

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in ("index", "uuid")}


def kind_of(name: str) -> str:
    """Of a `Device.name`."""
    return "cuda" if name.endswith("sm") else "cpu"


def describe(device: torch.device) -> Device:
    """The `Device` behind a tensor's device. Raises `UnsupportedError` if no back end runs on it."""
    if device.type == "cpu":
        return replace(_processor(), units=torch.get_num_threads())
    if device.type == "cuda" and torch.version.cuda:
        return _card(torch.cuda.current_device() if device.index is None else device.index)
    raise UnsupportedError(f"there is no back end for the device {device}; autotune runs on NVIDIA cards and on CPUs")


def choose(name: str | torch.device | None, threads: int | None = None) -> Device:
    """The device that a user named: by default CUDA where there is a card, else the CPU."""
    name = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", name):
        raise ArgumentError(f"unknown device {name!r}; use cpu, cuda or cuda:N. Only `tune` takes several")
    device = torch.device(name)
    if device.type == "cpu":
        return replace(_processor(), units=threads or torch.get_num_threads())
    if (device.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(
            f"no device {name}: PyTorch {torch.__version__} sees {torch.cuda.device_count()} CUDA card(s)"
        )
    return describe(device)


def choose_several(names: Any, threads: int | None = None) -> list[Device]:
    """As `choose`, but also `all`, a list of devices, or their names with commas between them."""
    listed = names if isinstance(names, list | tuple) else str(names or "").split(",")
    listed = [str(name).strip() for name in listed]
    if listed == ["all"]:
        return _all_cards() if torch.cuda.is_available() else [choose("cpu", threads)]
    if not listed or (len(listed) > 1 and not all(name.startswith("cuda") for name in listed)):
        # The cards' builders would disturb the times on a CPU.
        raise ArgumentError(f"a list of devices names cards only, as in cuda:0,cuda:1; not {names!r}")
    return list({device.index: device for device in (choose(name, threads) for name in listed)}.values())


def _all_cards() -> list[Device]:
    cards, refusals = [], []
    for index in range(torch.cuda.device_count()):
        try:
            cards.append(choose(f"cuda:{index}"))
        except UnsupportedError as error:
            refusals.append(f"cuda:{index} is left out: {error}")
    if not cards:
        raise UnsupportedError("; ".join(refusals))
    for refusal in refusals:
        warn_once(refusal)
    return cards


@cache
def _card(index: int) -> Device:
    card: Any = torch.cuda.get_device_properties(index)
    if (card.major, card.minor) < OLDEST_CAPABILITY:
        raise UnsupportedError(f"{card.name} is sm_{card.major}{card.minor}; the CUDA back end needs sm_80 or later")
    return Device(
        kind="cuda",
        model=card.name,
        units=card.multi_processor_count,
        arch=f"sm_{card.major}{card.minor}{'a' if card.major >= 9 else ''}",  # wgmma needs the "a" target
        shared_bytes_per_block=card.shared_memory_per_block_optin,
        shared_bytes_per_unit=card.shared_memory_per_multiprocessor,
        threads_per_unit=card.max_threads_per_multi_processor,
        registers_per_unit=card.regs_per_multiprocessor,
        l2_bytes=card.L2_cache_size,
        index=index,
        uuid=f"GPU-{card.uuid}",
    )


@cache
def _processor() -> Device:
    first_core = Path("/proc/cpuinfo").read_text(encoding="utf-8").split("\n\n")[0]
    facts = {
        name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first_core.splitlines())
    }
    # Binaries are built with -march=native, so their key must tell instruction sets apart.
    features = sorted((facts.get("flags") or facts.get("Features") or "").split())
    model = facts.get("model name") or f"{platform.machine()} {facts.get('CPU part', '')}"
    return Device(kind="cpu", model=model, units=1, arch=f"{platform.machine()}-{digest(features)[:8]}")
