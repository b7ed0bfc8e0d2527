"""PyTorch in the place of a kernel that is being built in the background."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from ..core import torch_private
from ..core.device import Device
from ..core.environment import WORKER_TEMP
from ..core.errors import AutotuneError
from ..core.workload import TensorSpec, Workload
from ..definition.modes import MODES
from ..definition.op import Op
from .background import Job
from .fallback import obstacle_in, torch_launches
from .gradients import backward_workloads
from .launch import Launch
from .settings import Settings

counts = {"torch_while_building": 0}

Expect = Callable[[Op, Workload], None]
"""Has the kernel of a workload built, which a later call will need."""


def may_stand_in(active: Settings) -> bool:
    """A run that must be reproducible cannot change kernels at a random step, and a graph would keep PyTorch's."""
    return (
        active.allow_torch
        and not (MODES["deterministic"].read() or MODES["cudnn_deterministic"].read())
        and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        and WORKER_TEMP not in os.environ
    )


def may_be_recomputed() -> bool:
    """Activation checkpointing takes a call's saved tensors through hooks, and makes the call again to get them."""
    return torch.is_grad_enabled() and bool(torch_private.saved_tensor_hooks(False))


@dataclass(eq=False)
class StandIn:
    op: Op
    workload: Workload
    device: Device
    active: Settings
    job: Job | None  # None if there is no room for one now
    _has_expected: dict[Hashable, bool] = field(default_factory=dict)

    @property
    def is_needed(self) -> bool:
        return self.job is not None and self.job.is_under_way

    def launches(self, arguments: Sequence[Any], expect: Expect) -> tuple[Launch, Launch | None]:
        """A plan's `launch` and `through_torch` for this call. Without the second, the op's own backward runs."""
        all_outputs, through_torch = self._launches
        pairs = zip(self.op.names, arguments, strict=True) if torch.is_grad_enabled() else ()
        if not (needs := frozenset(name for name, value in pairs if getattr(value, "requires_grad", False))):
            return all_outputs, through_torch
        # The kernel may be ready by a checkpoint's second pass, which must save the same tensors as this one.
        if may_be_recomputed() or not self._expect_backward(expect, needs, {}):
            return all_outputs, None
        return all_outputs, partial(self._call_and_listen, expect, needs)

    @cached_property
    def _launches(self) -> tuple[Launch, Launch]:
        all_outputs, through_torch = torch_launches(self.op, self.workload)
        return partial(_counted, all_outputs), partial(_counted, through_torch)

    def _call_and_listen(self, expect: Expect, needs: frozenset[str], *arguments: Any) -> Any:
        """Only the backward pass shows the layouts that the gradients really have."""
        results, layouts = self._launches[1](*arguments), {}

        def on_gradient(name: str, index: int, gradients: Sequence[torch.Tensor | None]) -> None:
            if (gradient := gradients[index]) is not None and not obstacle_in(gradient):
                layouts[name] = TensorSpec.of(gradient, gradient.data_ptr())
                self._expect_backward(expect, needs, layouts)

        for name, result in zip(self.op.public_names, results, strict=True):
            if result is not None and result.grad_fn is not None:
                result.grad_fn.register_prehook(partial(on_gradient, name, result.output_nr))
        return results

    def _expect_backward(self, expect: Expect, needs: frozenset[str], layouts: dict[str, TensorSpec]) -> bool:
        """Whether the workloads of the op's backward pass can be told without running it."""
        if (key := (needs, tuple(layouts.items()))) not in self._has_expected:
            try:
                workloads = backward_workloads(self.op, self.workload, needs, layouts)
            except AutotuneError:
                workloads = None
            self._has_expected[key] = workloads is not None
            for op, workload in workloads or ():
                expect(op, op.workload({name: workload[name] for name in op.names}))  # with the modes of now
        return self._has_expected[key]


def _counted(launch: Launch, *arguments: Any) -> tuple[torch.Tensor | None, ...]:
    counts["torch_while_building"] += 1
    return launch(*arguments)
