"""A call of a tuned function that the command line names, as in `gemm.py:matmul(1024, 1024, 1024)`."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

import tilelang.language as T
import torch
from tilelang.autotuner.tuner import AutoTuneImpl

from ..core.device import KINDS, Device
from ..core.errors import ArgumentError, AutotuneError
from ..definition.existing import target_of
from ..manifest.entries import Entry
from ..manifest.imports import import_ops
from .decorator import TunedFunction
from .signature import Declared, NoInputsError


def entry_for(text: str, device: Device, is_here: bool) -> tuple[Entry, Declared | None]:
    """With the parameters that its tensors suit, or None if its kernels can only be built."""
    if not (match := re.fullmatch(r"([^()]+:(\w+))(\(.*\))", text.strip(), re.DOTALL)):
        raise ArgumentError(f"--call takes a file or a module and a call, as in 'gemm.py:matmul(64, 64)'; not {text!r}")
    source, name, arguments = match.groups()
    if not isinstance(found := getattr(import_ops(source, Path()), name, None), AutoTuneImpl):
        raise ArgumentError(f"{source} has neither @tilelang.autotune nor @autotune.tuned")
    try:
        args, kwargs = eval(f"(lambda *args, **kwargs: (args, kwargs)){arguments}", {"torch": torch, "T": T})
        call, inputs = TunedFunction.like(found).kernel_call(args, kwargs, device)
        kind, _ = target_of(call.compiling)
        if is_here and kind in (None, device.kind):
            with suppress(NoInputsError):
                problem = call.open(inputs)
                if call.has_reference:
                    call.consult_reference(problem)
                entry = Entry(problem.op, arguments, problem.workload, tensors=problem.snapshot)
                return entry, call.signature.declared
        problem = call.only_to_build()
    except Exception as error:
        cause = error if isinstance(error, AutotuneError) else f"{type(error).__name__}: {error}"
        raise ArgumentError(f"--call {name}{arguments}: {cause}") from None
    return Entry(problem.op, arguments, problem.workload, devices=(kind,) if kind else KINDS), None
