"""Outside a search, an op that has no reference is checked against the finalists of its winner."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ..core.errors import BuildError
from ..runtime import kernels
from ..store.binaries import Binaries
from ..store.validity import ranked, staleness
from ..store.winners import Winners
from .task import Task

_PANEL = 3  # the fewest that can outvote a wrong one


def with_witnesses(task: Task, builds: bool = False) -> Task:
    """They stay None if it has no winner, or if too few of its finalists are built, as a shipped winner's are not."""
    if task.op.has_reference or task.witnesses is not None:
        return task
    binaries = Binaries(task.cache_dir)
    for winner in ranked(Winners(task.cache_dir), task.op, task.workload, task.device):
        requests = (task.request(each["config"]) for each in winner.finalists)
        current = [each for each in requests if not staleness(winner, each, binaries.programs)]
        for request in current[:_PANEL] if builds else ():
            with suppress(BuildError):
                kernels.obtain(request, binaries)
        built = [task.candidate(each.config, binary) for each in current if (binary := binaries.find(each))]
        if len(built) >= min(len(winner.finalists), 2):
            return replace(task, witnesses=tuple(built))
    return task
