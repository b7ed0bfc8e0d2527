"""Architectures of cards, for building kernels where there is none."""

from __future__ import annotations

import re
from contextlib import suppress

import torch

from .device import OLDEST_CAPABILITY, Device, choose
from .errors import ArgumentError, UnsupportedError

_KIB, _MIB = 1 << 10, 1 << 20


def _card(model: str, arch: str, units: int, shared_kib: int, threads: int, l2_mib: int) -> Device:
    """CUDA keeps 1 KiB of a multiprocessor's shared memory for each block."""
    shared = shared_kib * _KIB
    return Device("cuda", model, units, arch, shared - _KIB, shared, threads, 64 * _KIB, l2_mib * _MIB)


# A template may read the limits that differ within an architecture, so each stands for one common card.
_TYPICAL_CARDS = (
    _card("NVIDIA A100-SXM4-80GB", "sm_80", 108, 164, 2048, 40),
    _card("NVIDIA A10", "sm_86", 72, 100, 1536, 6),
    _card("NVIDIA L40S", "sm_89", 142, 100, 1536, 96),
    _card("NVIDIA H100 80GB HBM3", "sm_90a", 132, 228, 2048, 50),
    _card("NVIDIA B200", "sm_100a", 148, 228, 2048, 126),
    _card("NVIDIA GeForce RTX 5090", "sm_120a", 170, 100, 1536, 96),
)


def capability_of(arch: str) -> tuple[int, int]:
    """`sm_90`, `sm_90a`, `90` and `9.0` all name one kind of card."""
    match = re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)[af]?", arch.lower())
    if match is None:
        raise ArgumentError(f"unknown architecture {arch!r}; name a card's, such as sm_80 or sm_90a")
    if (capability := (int(match[1]), int(match[2]))) < OLDEST_CAPABILITY:
        raise ArgumentError(f"{arch} is too old: the CUDA back end needs sm_80 or later")
    return capability


def cards_here() -> list[Device]:
    cards = []
    for index in range(torch.cuda.device_count()):
        with suppress(UnsupportedError):  # it is too old
            cards.append(choose(f"cuda:{index}"))
    return cards


def card_called(name: str) -> Device | None:
    """From a `Device.name`: such a card of this machine, or else a typical one."""
    return next((card for card in (*cards_here(), *_TYPICAL_CARDS) if card.name == name), None)


def typical_card(arch: str) -> Device:
    for card in _TYPICAL_CARDS:
        if capability_of(card.arch) == capability_of(arch):
            return card
    known = ", ".join(card.arch for card in _TYPICAL_CARDS)
    raise ArgumentError(f"the limits of {arch} are known only where such a card is; without one, name one of {known}")
