"""Tells dispatch whether a recording is under way. The recording code is imported only if one is."""

from __future__ import annotations

import os
from collections.abc import Callable

from ..commands.record import FOLDERS
from ..core.workload import Workload
from ..definition.op import Op


def counter_for(op: Op, workload: Workload, kind: str) -> Callable[[], None] | None:
    """What to call on each call of the workload on a device of this kind, or None if nothing is being recorded."""
    # A child process may outlive its recording, whose folder is then gone.
    folders = [folder for folder in os.environ.get(FOLDERS, "").split(os.pathsep) if os.path.isdir(folder)]
    if not folders:
        return None
    from ..commands.record.counting import counter

    return counter(folders, op, workload, kind)
