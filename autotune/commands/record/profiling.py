"""Profiles a recorded script's second step, and its first in case there is no other.

A profile starts at an op's call, and ends with the step. Events take memory, so it is cut short after some calls, or
after some time in other code. It also gives way to a profiler of the script's, and to a fork, which would inherit it.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch.autograd import profiler

from ...core import torch_private
from ...core.environment import recordings
from ..script import models
from . import steps
from .attribution import MARK, attribute
from .share import FIRST_STEP, PART, STEP, Share

_MOST_CALLS = 5000
_MOST_SECONDS = 0.25  # of Python outside our ops. A loop of tiny ops makes a gigabyte of events in a second
_MOST_CUDA_SECONDS = 5.0  # in all, since graphs and other threads launch kernels while the main thread waits
_TICK_SECONDS = 0.002
_UNANSWERED: set[None] = set()


class _Profile:
    """One that is under way. It is made on the main thread."""

    def __init__(self, kind: str, span: str) -> None:
        self.kind, self.span = kind, span
        self.depth = 0  # of the main thread's calls of ops
        self._profile = _Ours(use_device="cuda" if kind == "cuda" else None, use_kineto=True)
        if kind == "cuda":
            torch.cuda.synchronize()  # earlier work is no part of it
        self._profile.__enter__()
        self._calls, self._busy_seconds, self._started = 0, 0.0, time.monotonic()
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._ended = threading.Event()
        self._timer = threading.Thread(target=self._watch, daemon=True)
        self._timer.start()

    @contextmanager
    def marking(self, op: str) -> Iterator[None]:
        self._calls += 1
        with self.in_our_code(), profiler.record_function(MARK + op):
            yield

    @contextmanager
    def in_our_code(self) -> Iterator[None]:
        is_main = _on_main_thread()
        self.depth += is_main
        try:
            yield
        finally:
            self.depth -= is_main

    @property
    def is_too_long(self) -> bool:
        is_late = self.kind == "cuda" and time.monotonic() - self._started > _MOST_CUDA_SECONDS
        return is_late or self._calls > _MOST_CALLS or self._busy_seconds > _MOST_SECONDS

    def _watch(self) -> None:
        """The script may never call an op again. A tick counts if it ran Python, and did not wait or stay in one op."""
        asked = None
        while not self._ended.wait(_TICK_SECONDS):
            if _UNANSWERED:
                asked = None
                continue
            now = time.clock_gettime(self._clock)
            if asked and not self.depth:
                self._busy_seconds += now - asked
            asked = now
            _UNANSWERED.add(None)
            _on_next_bytecode("PySet_Clear", _UNANSWERED)
            if self.is_too_long:
                _on_next_bytecode("PyObject_IsTrue", _CUT)

    def end(self, is_whole: bool) -> Share:
        self._profile.__exit__(None, None, None)
        self._ended.set()
        self._timer.join()
        results: Any = self._profile.kineto_results
        total, by_op = attribute(results.events(), self.kind)
        obstacle = None if total else "the profiler saw no work on the device"
        return Share(self.kind, self.span if is_whole else PART, total, by_op, obstacle)


class _Cut:
    """Python tests it for truth on the main thread. A ctypes callback would swallow a Ctrl-C that came meanwhile."""

    def __bool__(self) -> bool:
        models.uncompiled(_profiler.cut_if_too_long)()
        return False


class _Profiler:
    def __init__(self) -> None:
        self.spans: list[str] = []  # that are still to be profiled
        self._profile: _Profile | None = None
        self._is_due, self._trains = True, False
        # PyTorch writes to freed memory if a range that began in one profile ends in the next.
        self._older: WeakSet[profiler.record_function] = WeakSet()
        self._spanning: WeakSet[profiler.record_function] = WeakSet()

    def marking(self, op: str, kind: str) -> AbstractContextManager[None]:
        """Around each call of an op."""
        if self.spans and self._is_due and not (self._profile or self._spanning) and self._can_switch():
            self._start(kind)
        self.cut_if_too_long()
        return profile.marking(op) if (profile := self._profile) else nullcontext()

    def describing(self) -> AbstractContextManager[None]:
        """Around the work that a new workload makes for us, which is slow and has few events."""
        return profile.in_our_code() if (profile := self._profile) else nullcontext()

    def _can_switch(self) -> bool:
        """A backward pass puts back the thread's profiler when it ends, and stopping one waits for the card."""
        if not _on_main_thread() or torch_private.graph_task_id() != -1 or (self._profile and self._profile.depth):
            return False
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def _start(self, kind: str) -> None:
        self._is_due, self._older = False, WeakSet(models.instances_of(profiler.record_function))
        uses_card = torch.cuda.is_initialized() and torch.cuda.memory_allocated()  # its first op may be on the CPU
        try:
            self._profile = _Profile("cuda" if uses_card else kind, self.spans.pop(0))
        except (RuntimeError, AssertionError) as error:
            self.give_up(f"the profiler did not start: {error}")

    def cut_if_too_long(self) -> None:
        if (profile := self._profile) and profile.is_too_long:
            self.stop()

    def end_step(self, trains: bool) -> None:
        self.stop(is_whole=True)
        self._is_due, self._trains = True, trains

    def end_process(self) -> None:
        self.stop(is_whole=not self._trains)

    def stop(self, is_whole: bool = False) -> None:
        if (profile := self._profile) and self._can_switch():
            self._profile = None
            profile.end(is_whole).note(recordings())
            self._spanning = WeakSet(models.instances_of(profiler.record_function)) - self._older

    def give_up(self, obstacle: str) -> None:
        self.stop()
        if self.spans:
            self.spans.clear()
            Share(obstacle=obstacle).note(recordings())


class _Ours(profiler.profile):
    __init__ = profiler.profile.__init__  # as it is before `arm`


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _on_next_bytecode(function: str, argument: object) -> None:
    """Has the main thread, which alone can stop its profile, call a function of Python's C API."""
    ctypes.pythonapi.Py_AddPendingCall(getattr(ctypes.pythonapi, function), ctypes.py_object(argument))


def _giving_way(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def first_stop_ours(self: Any, enabled: bool = True, *args: Any, **kwargs: Any) -> None:
        if enabled:
            _profiler.give_up("the program runs a profiler of its own")
        construct(self, enabled, *args, **kwargs)

    return first_stop_ours


_profiler, _CUT = _Profiler(), _Cut()
marking, describing = _profiler.marking, _profiler.describing


def arm() -> None:
    _profiler.spans = [FIRST_STEP, STEP]
    steps.listeners.append(_profiler.end_step)
    for theirs in (profiler.profile, profiler.emit_nvtx, profiler.emit_itt):  # torch.profiler makes the first
        type.__setattr__(theirs, "__init__", _giving_way(vars(theirs)["__init__"]))
    os.register_at_fork(before=_profiler.stop)
    atexit.register(_profiler.end_process)
