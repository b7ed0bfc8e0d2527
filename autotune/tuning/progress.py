"""The progress bar, on stderr. Where that is no terminal, a line now and then stands in for it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from ..core.text import printable
from .results import Result, TuningResult
from .study import Study

_REFRESH_SECONDS, _LINE_SECONDS = 0.25, 10.0


class Progress:
    def __init__(
        self, workloads: int, trials: int, deadline: float, enabled: bool, names_devices: bool = False
    ) -> None:
        self.console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False, emoji=False)
        self.workloads, self.trials, self.deadline = workloads, trials, deadline
        self.names_devices = names_devices
        self.finished: list[Result] = []
        self.started = self.shown = time.monotonic()
        # Refreshed by hand: a thread that wakes on a timer would disturb timing on a CPU.
        columns = (BarColumn(bar_width=20), TextColumn("{task.description}", markup=False))
        self.bar = Bar(
            *columns, console=self.console, auto_refresh=False, transient=True, disable=not self.console.is_terminal
        )
        self.row = self.bar.add_task("starting workers")

    def __enter__(self) -> Progress:
        if self.console.is_terminal:
            self.bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.console.is_terminal:
            self.bar.stop()

    def finish(self, result: Result) -> None:
        self.finished.append(result)
        outcome = result.reason or (f"{result.time_us:.2f} µs" if result.time_us else "")
        place = f" on {result.device}" if self.names_devices and isinstance(result, TuningResult) else ""
        name = f"{result.op} {printable(result.id)}{place}"
        self.console.print(
            f"[{len(self.finished)}/{self.workloads}] {name}: {result.status}, {outcome}", soft_wrap=True
        )

    def show(self, running: Sequence[Study]) -> None:
        now = time.monotonic()
        if now - self.shown < (_REFRESH_SECONDS if self.console.is_terminal else _LINE_SECONDS):
            return
        self.shown = now
        searched = [result.trials_run for result in self.finished if result.trials_run]
        usual = sum(searched) / len(searched) if searched else self.trials
        done = sum(searched) + sum(len(each.new_trials) for each in running)
        to_do = usual * (self.workloads - len(self.finished) - len(running))
        to_do += sum(max(usual - len(each.trials), len(each.pending), 1) for each in running)
        text = f"{len(self.finished)}/{self.workloads} workloads, {done} trials"
        if done:
            left = min((now - self.started) / done * to_do, max(self.deadline - now, 0))
            text += f", about {timedelta(seconds=round(left))} left"
        if leader := next((each for each in running if each.best_us), None):
            text += f"; best so far {leader.best_us:.2f} µs for {printable(leader.target.entry.id)}"
        if self.console.is_terminal:
            self.bar.update(self.row, description=text, completed=done, total=done + to_do, refresh=True)
        else:
            self.console.print(text, soft_wrap=True)
