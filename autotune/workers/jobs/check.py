"""The job behind `autotune check`."""

from __future__ import annotations

from collections.abc import Sequence

from ...checking.agreement import MATCHES
from ..reporter import Reporter
from ..sending import SentTask
from ..task import Candidate
from .measure import holding_device


def check(report: Reporter, sent: SentTask, candidates: Sequence[Candidate]) -> None:
    """Sends `Tried` for each, unless one of them ends the job. It logs nothing, since no search chose these."""
    with holding_device(report, sent, candidates, logs=False, is_final=False) as trials:
        trials.votes = trials.task.op.is_voted_on
        checks = trials.check_every_case(range(len(candidates)))
        for index in set(range(len(candidates))) - trials.failed:
            trials.add(index, "ok", message=checks.get(index, MATCHES))
