"""Calls of an op beside PyTorch's, and how they are drawn, built and compared.

A family may have a module in `calls/` whose `draw(rng, device)` yields `Call`s. The shared conformance test runs them.
Where sizes depend on static arguments, the module also has `resized(entry, rng)`, which draws a workload like a row's.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from helpers import request_for
from torch.testing import assert_close

import autotune
from autotune.core.device import choose
from autotune.manifest.loading import load
from autotune.runtime import settings
from autotune.store.binaries import Binaries
from autotune.workers.evaluator import Evaluator
from autotune.workers.task import Task

LAYOUTS = ("contiguous", "contiguous", "permuted", "gaps", "unaligned")


@dataclass
class Call:
    """Tensors that require a gradient are differentiated. Tolerances are `assert_close`'s, and by default its own."""

    ours: Callable
    theirs: Callable
    arguments: tuple
    options: dict = field(default_factory=dict)
    tolerance: dict = field(default_factory=dict)
    gradient_tolerance: dict = field(default_factory=dict)
    same_strides: bool = True

    def __str__(self):
        def show(value):
            return f"{value.dtype}{list(value.shape)}/{value.stride()}" if torch.is_tensor(value) else repr(value)

        parts = [*map(show, self.arguments), *(f"{name}={show(value)}" for name, value in self.options.items())]
        return f"{self.ours.__name__}({', '.join(parts)})"

    def run(self, function):
        """The result and the gradients. They are seeded, so both functions are given the same one."""
        values = (*self.arguments, *self.options.values())
        leaves = [value for value in values if torch.is_tensor(value) and value.requires_grad]
        result = function(*self.arguments, **self.options)
        if not result.requires_grad:
            return result, ()
        gradient = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)
        return result.detach(), torch.autograd.grad(result, leaves, gradient, allow_unused=True)

    def check(self):
        """By default PyTorch may not stand in for a kernel, so what is compared is ours."""
        with autotune.configure(allow_native=False):
            in_python = self.run(self.ours)
        theirs = self.run(self.theirs)
        self._compare(in_python, theirs)
        for _ in range(3):  # on a card: the first launch, the recording of the backward pass, and its replay
            self._compare(self.run(self.ours), theirs)

    def _compare(self, ours, theirs):
        def named(message):
            return f"{self}: {message}"

        (actual, gradients), (expected, wanted) = ours, theirs
        assert_close(actual, expected, equal_nan=True, msg=named, **self.tolerance)
        if self.same_strides:
            assert autotune.TensorSpec.of(actual) == autotune.TensorSpec.of(expected), str(self)
        assert_close(_dense(gradients), _dense(wanted), equal_nan=True, msg=named, **self.gradient_tolerance)
        assert [getattr(each, "layout", None) for each in gradients] == [
            getattr(each, "layout", None) for each in wanted
        ], str(self)


def _dense(gradients):
    return [None if each is None else each.to_dense() for each in gradients]


def laid_out(values, layout, rng):
    """The same values in one of `LAYOUTS`."""
    if layout == "permuted":
        order = rng.sample(range(values.ndim), values.ndim)
        return values.permute(order).contiguous().permute([order.index(axis) for axis in range(values.ndim)])
    if layout == "gaps" and values.ndim:
        axis, shape = rng.randrange(values.ndim), list(values.shape)
        shape[axis] *= 2
        return values.new_zeros(shape)[(slice(None),) * axis + (slice(None, None, 2),)].copy_(values)
    if layout == "unaligned":
        return values.new_zeros(values.numel() + 1)[1:].view(values.shape).copy_(values)
    return values


def any_layout(values, rng):
    return laid_out(values, rng.choice(LAYOUTS), rng)


def build_together(requests, cache):
    from autotune.backends.building import Built, build

    binaries = Binaries(cache)
    if missing := [request.program for request in requests if binaries.find(request) is None]:
        for built in build(missing):
            assert isinstance(built, Built), (built.program.function, built.error)
            binaries.add(built.library, built.descriptors.values())


def check_requests(requests, cache):
    """Puts each config through the tuner's check, on every case."""
    build_together(requests, cache)
    for request in requests:
        print(request.workload, request.config)
        with torch.no_grad():
            task = Task.of(request.op, request.workload, request.device, cache, None, timeout=30)
            evaluator, candidate = Evaluator(task), task.candidate(request.config, Binaries(cache).find(request))
            for case in (*evaluator.cases, *evaluator.other_cases()):
                evaluator.check(candidate, case)


def prebuild(work, device):
    """Builds the default kernels that `work()` will need in one batch, which is several times quicker.

    `work` is run once with PyTorch serving. Returns the names of the ops that it called.
    """
    place = choose(device)
    with tempfile.TemporaryDirectory() as folder:
        with autotune.record(manifest := Path(folder, "calls.yaml")):
            work()
        entries = load(manifest, place).entries
    configs = [(entry, entry.op.default_config(entry.workload, place)) for entry in entries]
    requests = [request_for(entry.op, entry.workload, config, place) for entry, config in configs if config is not None]
    build_together(requests, settings.current().cache_dir)
    return {entry.op.name for entry in entries}


def check_all(calls, device):
    """Returns the names of the ops that served them."""
    calls = list(calls)
    names = prebuild(lambda: [call.run(call.ours) for call in calls], device)
    for call in calls:
        call.check()
    return names
