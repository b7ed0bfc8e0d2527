"""Keeps the fork servers from one command to the next: their imports take longer than most searches."""

import atexit
from functools import partial
from unittest import mock

from autotune.workers.background import LowPriorityPool
from autotune.workers.pool import WorkerPool
from autotune.workers.process import ForkServer


class WarmPool(WorkerPool):
    """Its servers import what most checks load on the way, which would cost each new worker two seconds."""

    def server_for(self, kind=None):
        more = () if kind == "cuda" else ("torch._dynamo", "autotune.ops")  # a card's server must not touch the driver
        with mock.patch("autotune.workers.pool.ForkServer", partial(ForkServer, *more)):
            return super().server_for(kind)


class WarmBackgroundPool(LowPriorityPool, WarmPool):
    pass


class KeptPool(WarmPool):
    """Workers are still new for each command."""

    def __exit__(self, *exception):
        self.end_workers()


_pool = KeptPool()
atexit.register(_pool.close)


def kept_pool():
    return _pool
