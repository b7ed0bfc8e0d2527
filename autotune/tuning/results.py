"""What `tune` reports for each workload, and `bench` builds on."""

from __future__ import annotations

import html
import math
from dataclasses import dataclass, field
from typing import Any

from ..core.space import Config
from ..core.text import describe_config, number, printable
from ..store.trials import Trial


@dataclass
class Result:
    """`status` is `tuned`, `cached`, `measured`, `planned`, `skipped` or `failed`; the last two have a `reason`.

    `trials_run` counts this run's new trials, and `failures` those of them that failed, by cause. Times are in
    microseconds, and `interval_us` is the 95% confidence interval of `time_us`.
    """

    op: str
    id: str
    status: str
    trials_run: int = 0
    config: Config | None = None
    time_us: float | None = None
    interval_us: list[float] | None = None
    torch_us: float | None = None
    default_us: float | None = None
    failures: dict[str, int] = field(default_factory=dict)
    reason: str | None = None


@dataclass
class TuningResult(Result):
    """`device` is the name that the winner is stored under. A run over several models of card has a result for each.

    `check` says that the winner "matches the reference", or with none that it "agrees with the other configs".
    `sizes` are the dynamic sizes at which the winner was timed.
    """

    device: str = ""
    check: str | None = None
    sizes: dict[str, int] | None = None


@dataclass(repr=False)
class CallResult(TuningResult):
    """What `my_op.tune` gives. `trials` are all that ran on these values, in this run or an earlier one.

    Each has a `config`, a `status`, a `time_us` if that is `ok`, and otherwise a `message`.
    """

    trials: list[Trial] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{self._summary()}>"

    def __str__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([self._summary(), "", *lines])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        head, *body = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for tag in ["td" if index else "th"] for cell in row)
            for index, row in enumerate(self._rows())
        )
        rows = "".join(f"<tr>{row}</tr>" for row in body)
        # The classes stop a notebook from reading a compiler's message as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(self._summary())}</p>'
            f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table></div>"
        )

    def _summary(self) -> str:
        times = {"PyTorch": self.torch_us, "default config": self.default_us}
        others = "".join(f"; {name} {number(time_us, ' µs')}" for name, time_us in times.items() if time_us)
        winner = f"{number(self.time_us, ' µs')} with {describe_config(self.config) or 'its only config'}"
        return printable(f"{self.op} {self.id}, {self.status} on {self.device}: {winner}{others}; it {self.check}")

    def _rows(self) -> list[list[str]]:
        """A heading, the winner with its time in the finals, and the others from the fastest to those that failed."""
        knobs = list(dict.fromkeys(name for trial in self.trials for name in trial.config))
        rows = [[*knobs, "µs", "outcome"]]
        for trial in sorted(self.trials, key=lambda each: (each.config != self.config, each.time_us or math.inf)):
            outcome = ": ".join([trial.status, *trial.message.strip()[:200].splitlines()[:1]])
            time_us, outcome = (self.time_us, "winner") if trial.config == self.config else (trial.time_us, outcome)
            rows.append([*(str(trial.config.get(name, "")) for name in knobs), number(time_us), outcome])
        return [list(map(printable, row)) for row in rows]
