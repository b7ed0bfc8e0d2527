"""The workers of a script that tunes as it goes."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..workers.pool import WorkerPool


class _ScriptPool(WorkerPool):
    """The script has imported TileLang, so copies of it build at once. The runner's server stays for its next miss."""

    builds_in_copies = True

    def __init__(self) -> None:
        super().__init__(builds=False, outlives_thread=True)
        self.lock = threading.RLock()

    def __exit__(self, *exception: object) -> None:
        self.end_workers()


_pool = _ScriptPool()
atexit.register(_pool.close)
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]  # the parent's workers are not the child's


@contextmanager
def workers() -> Iterator[WorkerPool]:
    with _pool.lock, _pool:
        yield _pool
