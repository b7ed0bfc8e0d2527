"""Keeps the processes that fork workers from one `tune` to the next: their imports take longer than most searches."""

import atexit
import os
import sys
from contextlib import ExitStack, contextmanager

from autotune.workers.pool import Nurseries


class KeptNurseries:
    """Stands in for `Nurseries`. Workers are still new for each run."""

    def __init__(self):
        self._open, self._inherited = ExitStack(), None
        atexit.register(self._close)

    def _close(self):
        self._open.close()
        self._inherited = None

    @contextmanager
    def __call__(self):
        inherited = (os.environ | {"PYTEST_CURRENT_TEST": ""}, list(sys.path), os.getcwd())
        if inherited != self._inherited:
            self._close()
            self._nurseries, self._inherited = self._open.enter_context(Nurseries()), inherited
        try:
            yield self._nurseries
        except BaseException:
            self._close()  # a run that raised may have left workers
            raise


kept_nurseries = KeptNurseries()
