"""`AutoTuner.run`. TileLang's class keeps its other methods, which only collect arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import tilelang
import torch
from tilelang.autotuner import AutoTuner, get_autotune_inputs
from tilelang.autotuner.param import AutotuneResult
from tilelang.autotuner.report import TrialReporter

from ..core.errors import ArgumentError, UnsupportedError
from ..store.trials import Trial
from . import arguments, budget
from .problem import Inputs, KernelCall
from .serving import kernel_for

_STATUSES = {"ok": "ok", "build": "compile_error", "timeout": "timeout"}  # in TileLang's words


def run(
    self: AutoTuner,
    warmup: int = 25,
    rep: int = 100,
    timeout: float = 180,
    use_pipeline: bool = False,
    enable_grouped_compile: bool = False,
    group_compile_size: int = 2,
    benchmark_devices: Sequence[int] | None = None,
    benchmark_multi_gpu: bool = False,
    early_stop: bool = False,
    early_stop_factor: float = 2.0,
    on_trial: Callable[[dict[str, Any]], None] | None = None,
) -> AutotuneResult:
    """Give the stored winner, or search for one. docs/drop-in.md says what becomes of each argument."""
    profile = SimpleNamespace(**vars(self.profile_args) | {"warmup": warmup, "rep": rep, "timeout": timeout})
    arguments.check_profile(profile)
    arguments.check_early_stop(early_stop, early_stop_factor)
    for name in ("jit_compile", "jit_elaborate"):
        if getattr(self, name) is not None:
            raise UnsupportedError(f"autotune cannot honour {name}: it traces and builds each config itself")
    if not callable(self.fn):
        raise ArgumentError(f"the kernel must be a function that returns a prim_func, not {type(self.fn).__name__}")
    args, kwargs = self._kernel_parameters or ((), ())
    self.configs = arguments.repeatable(self.configs)
    configs = arguments.listed(self.configs(*args, **dict(kwargs)) if callable(self.configs) else self.configs, self.fn)
    card = torch.device("cuda", benchmark_devices[0]) if benchmark_multi_gpu and benchmark_devices else None
    device = arguments.device_for(self.compile_args, card if torch.cuda.is_available() else None)
    compiling = replace(self.compile_args, verbose=False)
    call = KernelCall(self.fn, lambda knobs: self.fn(**knobs), configs, {}, compiling, profile, device)
    reporter = TrialReporter(on_trial, tilelang.logger)

    def report(trial: Trial) -> None:
        status, latency = _STATUSES.get(trial.status, "benchmark_error"), trial.time_us and trial.time_us / 1e3
        validation = "unknown" if trial.status != "ok" else "passed" if call.has_reference else "not_run"
        config = call.original(trial.config)
        reporter.emit(status, call.index_of(trial.config), config, latency, validation, trial.message or None)

    captured = get_autotune_inputs() if profile.supply_prog is None else None
    options = budget.options_for(timeout, None, len(configs))
    kernel = kernel_for(call, Inputs(captured, profile.supply_prog), options, on_trial=report)
    if not kernel.searched:
        reporter.emit("cache_hit")
    source = kernel.get_kernel_source()
    return AutotuneResult(kernel.latency, kernel.config, kernel.ref_latency, source, kernel.prim_func, kernel)
