"""Where generated values are invalid for an op, a check or a search runs on those of the call being planned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from ..checking.given import Kept, Snapshot, knows_valid_inputs, least_kept
from ..core.device import Device
from ..core.errors import UnsupportedError
from ..core.workload import Workload
from ..definition.op import Op
from ..store.validity import is_foreign
from ..store.winners import Winners

_call: ContextVar[tuple[Op | None, Sequence[Any]]] = ContextVar("call", default=(None, ()))


def kept_for(winners: Winners, op: Op, workload: Workload, device: Device) -> Kept:
    """Which tensors cannot be generated, as the op's nearest winner has found. A stale one tells that too."""
    near = () if knows_valid_inputs(op) else winners.nearest(workload, device)
    kept = next((winner.kept for _, winner in near if not is_foreign(winner, op)), "none")
    return "all" if kept == "all" else "none" if kept == "none" else least_kept(op, workload)


@contextmanager
def at_hand(op: Op, arguments: Sequence[Any]) -> Iterator[None]:
    token = _call.set((op, arguments))
    try:
        yield
    finally:
        _call.reset(token)


@contextmanager
def snapshot(op: Op, workload: Workload, device: Device, kept: Kept) -> Iterator[Snapshot | None]:
    """None if generated values will do."""
    if kept == "none":
        yield None
        return
    called, arguments = _call.get()
    if called is not op or (device.kind == "cuda" and torch.cuda.is_current_stream_capturing()):
        raise UnsupportedError(
            f"{op.name} is checked on a call's own values, which cannot be read while a CUDA graph is captured; "
            "call it once before"
        )
    with closing(Snapshot(workload, dict(zip(op.names, arguments, strict=True)))) as values:
        yield values
