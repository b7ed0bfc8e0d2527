"""Tells where the steps of a recorded script end, and stops it after `--steps` of them.

A step ends with the optimizer's. In a script that has no optimizer, it ends when a model is called again.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch.nn import Module
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..script import models
from .hooks import MOST_STEPS

listeners: list[Callable[[bool], None]] = []  # each is told whether the step was an optimizer's


class _Steps:
    def __init__(self, most: int) -> None:
        self._most, self._ended = most, 0
        self._called: WeakSet[Module] = WeakSet()  # in this step
        self._clock: WeakSet[Optimizer] = WeakSet()  # of several optimizers, the first
        self._trains: bool | None = None

    def model_called(self, model: Module) -> None:
        if model in self._called:
            self._called.clear()
            if self._trains is None:
                self._trains = bool(models.instances_of(Optimizer))
            if not self._trains:
                self._end()
        self._called.add(model)

    def optimizer_stepped(self, optimizer: Optimizer, *arguments: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and (not self._clock or optimizer in self._clock):
            self._clock.add(optimizer)
            self._trains = True
            models.uncompiled(self._end)()

    def _end(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._ended += 1
            for listener in listeners:
                listener(bool(self._trains))
            if self._ended == self._most:
                raise SystemExit(0)  # every rank gets here, so none is left waiting for another


def follow() -> None:
    steps = _Steps(int(os.environ.get(MOST_STEPS) or 0))
    models.on_model_call(steps.model_called)
    register_optimizer_step_post_hook(steps.optimizer_stepped)
