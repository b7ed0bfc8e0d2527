"""What a tuned function gives: a `JITKernel` that runs the binary which has passed the check."""

from __future__ import annotations

import copy
import math
import operator
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from tilelang.jit import JITKernel
from tilelang.jit.adapter import BaseKernelAdapter
from torch.compiler import is_dynamo_compiling

from ..backends import BACKENDS
from ..backends.request import Request
from ..core.device import Device, describe
from ..core.errors import ArgumentError, BuildError
from ..core.space import Config
from ..core.workload import FULL_ALIGNMENT, TensorSpec
from ..definition.reference import reference_hash
from ..manifest.options import TuningOptions
from ..runtime import kernels, settings
from ..runtime.dispatch import MOST_PLANS, counts
from ..runtime.launch import make_launch
from ..store.binaries import Binary
from ..store.winners import Winner
from ..timing.timer import Stopwatch
from .problem import Inputs, KernelCall, Problem, kernel_params
from .proving import panel_of, proved

Plan = Callable[[Sequence[Any]], Any]
"""Runs a call, given its inputs."""


class TunedKernel(JITKernel):
    """`latency` and `ref_latency` are in milliseconds, as in TileLang. `check` says how the winner was checked."""

    is_pinned = False  # by `with_config`, so that no finalist may take its place

    def __init__(
        self,
        call: KernelCall,
        problem: Problem,
        winner: Winner,
        binary: Binary,
        options: TuningOptions,
        searched: bool,
    ) -> None:
        compiling, signature = call.compiling, call.signature
        super().__init__(
            call.prim_func(winner.config),
            pass_configs={**(compiling.pass_configs or {}), **(call.original(winner.config).get("pass_configs") or {})},
            compile_flags=compiling.compile_flags,
            backend_context=BACKENDS[call.device.kind].context(call.device),
            from_database=True,
        )
        self.call, self.winner, self.check, self.searched = call, winner, winner.check, searched
        self._options, self._binary, self._cache_dir = options, binary, settings.current().cache_dir
        # For each set of dynamic sizes that has been checked, the kernel that passed.
        self._proved = [(problem.shapes.sizes, winner.config, kernels.load(binary, call.device.kind))]
        self._plans: dict[Hashable, Plan] = {}
        self._sizing = [signature.inputs.index(name) for name in signature.sizing_scalars]
        self.torch_function = self._run
        places = [list(signature.access).index(name) for name in signature.outputs]
        self.adapter = _Adapter(self, kernel_params(self.prim_func), places)
        is_its_own = winner.reference_hash == reference_hash(problem.op, problem.workload)
        torch_us = call.profile.ref_prog and ((is_its_own and winner.torch_us) or _time_here(call, problem))
        self.update_tuner_result(winner.time_us / 1e3, call.original(winner.config), torch_us and torch_us / 1e3)

    def __repr__(self) -> str:
        time = "not timed" if math.isnan(self.winner.time_us) else f"{self.winner.time_us:.2f} µs"
        return f"<{self.call.name} with {self.config}: {time}, and it {self.check}>"

    def _run(self, *inputs: Any, stream: int | None = None, skip_tensor_validation: bool = False) -> Any:
        """The options are those of TileLang's `cython` and `nvrtc` adapters."""
        if is_dynamo_compiling():  # it would go on to trace the checks and builds
            return torch.compiler.disable(self._run)(*inputs, stream=stream)
        if stream is not None and stream >= 0 and self.call.device.kind == "cuda":
            with torch.cuda.stream(torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()):
                return self._run(*inputs)
        key: list[Any] = [
            (each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % FULL_ALIGNMENT)
            if isinstance(each, torch.Tensor)
            else type(each)
            for each in inputs
        ]
        if self._sizing:
            key += [inputs[place] for place in self._sizing if place < len(inputs)]
        if (plan := self._plans.get(name := tuple(key))) is None:
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            plan = self._plans[name] = self._plan(inputs)
        counts["exact"] += 1
        return plan(inputs)

    __call__ = _run

    def _plan(self, inputs: Sequence[Any]) -> Plan:
        call, signature = self.call, self.call.signature
        given = Inputs(inputs)
        problem = call.problem(self._binary.descriptor["params"], given, self.winner.config)
        named = signature.named(inputs)
        tensors = {name: named[name] for name in signature.tensors if named[name] is not None}
        device = self._device_of(tensors)
        config, kernel = self._kernel_for(problem, given)

        declared, actual = problem.workload.present, {n: TensorSpec.of(t, t.data_ptr()) for n, t in tensors.items()}
        op = copy.copy(problem.op)
        # Those that are copied in and out. As in TileLang, autograd is not told of an update to any other.
        copied = (name for name in op.mutates if actual.get(name, declared[name]) != declared[name])
        vars(op)["mutates"] = dict.fromkeys(copied)
        workload = replace(problem.workload, tensors=declared | actual)
        launch = make_launch(Request.of(op, workload, config, device), kernel)
        is_single, is_copying = len(signature.outputs) == 1, any(declared[name] != actual[name] for name in actual)
        is_as_given = len(actual) == len(declared) and all(map(operator.is_, named.values(), inputs))
        if list(op.names) == signature.inputs and is_as_given and not is_copying:
            return (lambda inputs: launch(*inputs)[0]) if is_single else lambda inputs: [*launch(*inputs)]

        spares = {name: spec.empty(device.torch).zero_() for name, spec in declared.items() if name not in actual}
        order = op.names

        def rearranging(inputs: Sequence[Any]) -> Any:
            values = signature.named(inputs) | spares
            if is_copying:
                values |= {name: values[name].detach() for name in actual}
            results = launch(*[values[name] for name in order])
            return results[0] if is_single else [*results]

        return rearranging

    def _device_of(self, tensors: Mapping[str, torch.Tensor]) -> Device:
        """Any card of the model that it was built for."""
        tuned, places = self.call.device, {each.device for each in tensors.values()}
        device = describe(next(iter(places), tuned.torch))
        if len(places) > 1 or (device.kind, device.arch) != (tuned.kind, tuned.arch):
            found = ", ".join(f"{name} is on {each.device}" for name, each in tensors.items())
            raise ArgumentError(f"{self.call.name} is built for {tuned.model}, and needs its tensors there; {found}")
        return device

    def _kernel_for(self, problem: Problem, inputs: Inputs) -> tuple[Config, kernels.Kernel]:
        """Dynamic sizes unlike those that have been checked are checked now, on the call's own values."""
        sizes = problem.shapes.sizes
        for checked, config, kernel in self._proved:
            if all(_stands_for(checked.get(name, size), size, config) for name, size in sizes.items()):
                return config, kernel
        panel, failures = panel_of(self.winner), []
        # The winner may be the one that is wrong at this size.
        for place, config in enumerate(panel[: 1 if self.is_pinned else None]):
            try:
                order = panel[place:] + panel[:place]
                binary = proved(self.call, problem, inputs, order, self._cache_dir, self._options, self.winner, False)
            except (BuildError, ArgumentError) as error:
                failures.append(error)
            else:
                self._proved.append((sizes, config, kernels.load(binary, self.call.device.kind)))
                return self._proved[-1][1:]
        raise failures[0]

    @cached_property
    def by_tilelang(self) -> JITKernel:
        """The same program as TileLang builds it, for what only that has: its host code and its library."""
        target = "c" if self.call.device.kind == "cpu" else self.call.compiling.target  # "auto" is never the CPU
        return replace(self.call.compiling, target=target, pass_configs=self.pass_configs).compile_program(
            self.prim_func
        )

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        return self._binary.source if kernel_only else self.by_tilelang.get_kernel_source(kernel_only=False)

    def export_library(self, kernel_file: str) -> None:
        self.by_tilelang.export_library(kernel_file)


class _Adapter(BaseKernelAdapter):
    """What TileLang's profiler calls."""

    def __init__(self, kernel: TunedKernel, params: list[Any], result_idx: list[int]) -> None:
        self._kernel, self.kernel_global_source = kernel, kernel.get_kernel_source()
        super().__init__(None, params, result_idx)

    def _convert_torch_func(self) -> Callable[..., Any]:
        return self._kernel.torch_function

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        return self._kernel.get_kernel_source(kernel_only)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._kernel.by_tilelang.adapter, name)


def _stands_for(checked: int, size: int, config: Config) -> bool:
    """Whether they are within one doubling, and each tile that divides the checked one divides the other too.

    A tile is taken to be a power of two times some of the knobs, or of their factors.
    """
    knobs = (each for value in config.values() for each in (value if isinstance(value, list | tuple) else [value]))
    tiles = math.prod(each for each in knobs if isinstance(each, int) and each > 0) << 64
    return checked.bit_length() == size.bit_length() and size % math.gcd(checked, tiles) == 0


def _time_here(call: KernelCall, problem: Problem) -> float:
    """Microseconds of a `ref_prog` that no worker could time."""
    values, op = call.values_of(problem), problem.op
    stopwatch = Stopwatch(problem.workload, values, call.signature.written, 1 << 40, call.device)

    def run(*arguments: Any) -> Any:
        return op.baseline(**dict(zip(values, arguments, strict=True)))

    with torch.no_grad():
        sample = stopwatch.stream_sampler(run) if call.device.kind == "cuda" else stopwatch.sampler(run)
        return statistics.median(sample() for _ in range(5))
