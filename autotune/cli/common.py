"""The exit statuses, and the surroundings in which a command runs."""

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress

from ..commands.options import ManifestOptions, Options, RunOptions
from ..manifest.sources import read_ahead
from ..workers.pool import WorkerPool

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def exit_status(failed: bool, interrupted: bool) -> int:
    return INTERRUPTED if interrupted else FAILED if failed else 0


def _start_driver() -> None:
    """It holds no GIL, so it overlaps the import of PyTorch, which reports any fault when it asks for the card."""
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuInit(0)


@contextmanager
def working(options: Options) -> Iterator[WorkerPool]:
    """Entered before PyTorch is imported. Stdout is kept for the results: an imported file may print."""
    if isinstance(options, ManifestOptions) and options.manifests:
        read_ahead(options.manifests)  # so that a file over a limit is refused at once
    with WorkerPool() as pool, redirect_stdout(sys.stderr):
        runs_here = isinstance(options, RunOptions) and not options.dry_run and getattr(options, "ray", None) is None
        if runs_here and len(os.sched_getaffinity(0)) > 2:  # with cores to spare, the workers load while we do
            has_card = vars(options)["device"] != "cpu" and os.path.exists("/dev/nvidiactl")
            pool.warm_up("cuda" if has_card else "cpu")
            if has_card:
                threading.Thread(target=_start_driver).start()
        thresholds = gc.get_threshold()
        gc.set_threshold(100_000)  # imports and manifests make many objects and little garbage
        try:
            yield pool
        finally:
            gc.set_threshold(*thresholds)
