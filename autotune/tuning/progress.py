"""The progress bar, on stderr or in a notebook's cell. Elsewhere a line now and then stands in for it."""

from __future__ import annotations

import html
import importlib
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


class _NotebookBar:
    """Plain HTML. Rich's bar needs ipywidgets in the kernel, and their extension in the browser."""

    def __init__(self) -> None:
        self._handle = importlib.import_module("IPython.display").DisplayHandle()
        self._handle.display(self._drawn("starting workers", 0, 1), raw=True)

    def update(self, text: str, done: float, total: float) -> None:
        self._handle.update(self._drawn(text, done, total), raw=True)

    @staticmethod
    def _drawn(text: str, done: float, total: float) -> dict[str, str]:
        bar = f'<progress value="{done:g}" max="{max(total, 1):g}"></progress>'
        return {"text/plain": text, "text/html": f"{bar} <code>{html.escape(text)}</code>"}


class Progress:
    def __init__(
        self, workloads: int, trials: int, deadline: float, enabled: bool, names_devices: bool = False
    ) -> None:
        self.in_notebook = enabled and Console().is_jupyter
        self.console = Console(
            stderr=True, quiet=not enabled, force_jupyter=False, markup=False, highlight=False, emoji=False
        )
        self.in_terminal = self.console.is_terminal and not self.in_notebook  # a Jupyter kernel sets FORCE_COLOR
        self.cell: _NotebookBar | None = None
        self.workloads, self.trials, self.deadline = workloads, trials, deadline
        self.names_devices = names_devices
        self.finished: list[Result] = []
        self.started = self.shown = time.monotonic()
        # Refreshed by hand: a thread that wakes on a timer would disturb timing on a CPU.
        columns = (BarColumn(bar_width=20), TextColumn("{task.description}", markup=False))
        self.bar = Bar(*columns, console=self.console, auto_refresh=False, transient=True, disable=not self.in_terminal)
        self.row = self.bar.add_task("starting workers")

    def __enter__(self) -> Progress:
        if self.in_terminal:
            self.bar.start()
        self.cell = _NotebookBar() if self.in_notebook else None
        return self

    def __exit__(self, *exception: object) -> None:
        if self.in_terminal:
            self.bar.stop()
        if self.cell:
            done, trials = len(self.finished), sum(result.trials_run for result in self.finished)
            took = timedelta(seconds=round(time.monotonic() - self.started))
            self.cell.update(f"{done}/{self.workloads} workloads, {trials} trials, in {took}", done, self.workloads)

    def finish(self, result: Result) -> None:
        self.finished.append(result)
        if self.cell and self.workloads == 1 and not result.reason:  # the bar and the result say it all
            return
        outcome = result.reason or (f"{result.time_us:.2f} µs" if result.time_us else "")
        place = f" on {result.device}" if self.names_devices and isinstance(result, TuningResult) else ""
        name = f"{result.op} {printable(result.id)}{place}"
        self.console.print(
            f"[{len(self.finished)}/{self.workloads}] {name}: {result.status}, {outcome}", soft_wrap=True
        )

    def show(self, running: Sequence[Study]) -> None:
        now = time.monotonic()
        if now - self.shown < (_REFRESH_SECONDS if self.in_terminal or self.cell else _LINE_SECONDS):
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
        if self.cell:
            self.cell.update(text, done, done + to_do)
        elif self.in_terminal:
            self.bar.update(self.row, description=text, completed=done, total=done + to_do, refresh=True)
        else:
            self.console.print(text, soft_wrap=True)
