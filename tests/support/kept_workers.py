"""Keeps the fork servers from one command to the next: their imports take longer than most searches."""

import atexit

from autotune.workers.pool import WorkerPool


class KeptPool(WorkerPool):
    """Workers are still new for each command."""

    def __exit__(self, *exception):
        self.end_workers()


_pool = KeptPool()
atexit.register(_pool.close)


def kept_pool():
    return _pool
