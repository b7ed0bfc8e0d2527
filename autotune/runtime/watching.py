"""Tells when something watches or transforms the calls that a model makes. It must then meet PyTorch's own ops."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from ..core import torch_private
from ..core.torch_private import dispatch_mode_count, has_function_mode, is_exporting, is_jit_tracing
from . import dispatch
from .settings import state

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_GETATTR = Module.__getattr__  # torch.fx replaces it while it traces, which is quicker to see than its flag


def is_watched(by_layer: bool = True) -> bool:
    """Whether a module is to run PyTorch's forward. A layer's call is then counted, unless it is being traced."""
    if is_dynamo_compiling():
        return is_exporting() or has_function_watcher()
    if not (dispatch_mode_count() or has_function_mode() or is_jit_tracing() or Module.__getattr__ is not _GETATTR):
        return False
    if is_compiling() and not (is_exporting() or has_watcher()):  # torch.compile, past Dynamo
        return False
    if is_traced():
        return True
    if not has_watcher() or is_checkpointed():  # in a checkpoint, the op decides
        return False
    if by_layer:
        count_torch_call()
    return True


def is_left_to_torch(op: Any, tensor: Any) -> bool:
    """Whether no kernel of the op can serve a tensor on this device, so that the caller may skip it. That is counted.

    It is known only on a CPU, of an op that has no winners there and whose `torch_if_untuned` holds for any workload.
    A step of decoding is mostly such calls, and the way through the op would make it up to a tenth slower.
    """
    if is_dynamo_compiling() or not op.dispatcher.idle_on_cpu.get(state.active):
        return False
    if type(tensor) not in _PLAIN or not tensor.is_cpu or dispatch_mode_count() or is_jit_tracing():
        return False
    dispatch.counts["torch"] += 1
    return True


def count_torch_call() -> None:
    """For `stats`, where PyTorch serves a call that no op has seen."""
    dispatch.counts["torch"] += 1


def is_traced() -> bool:
    """Whether a program is being made of the calls, or they have no values."""
    return (
        is_dynamo_compiling()
        or is_exporting()
        or is_jit_tracing()
        or is_fx_tracing()
        or any(map(_is_tracer, torch_private.dispatch_modes()))
    )


def is_fx_tracing() -> bool:
    return not is_dynamo_compiling() and Module.__getattr__ is not _GETATTR and torch_private.is_fx_tracing()


def _is_tracer(mode: Any) -> bool:
    """PyTorch's modes for fake, functional and proxy tensors; and any of ours that listens for the operators."""
    return getattr(mode, "wants_operators", False) or getattr(mode, "is_infra_mode", bool)()


def has_watcher() -> bool:
    """Whether a mode sees the calls as they run."""
    return not is_traced() and (bool(dispatch_mode_count()) or has_function_watcher())


def has_function_watcher() -> bool:
    """A default device is a function mode too, but only concerns factories. It is always the lowest."""
    if not has_function_mode():
        return False
    top = torch_private.function_mode_at(torch_private.function_mode_count() - 1)
    return not isinstance(top, torch_private.DeviceContext)


def is_checkpointed() -> bool:
    """Whether this call will be made again, or is being made again, to get the tensors that it saves."""
    hooks = torch.is_grad_enabled() and torch_private.saved_tensor_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"  # type: ignore[index]


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For our own bookkeeping, which no mode should see."""
    with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
        yield
