"""`autotune.record`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ...core.errors import AutotuneWarning
from ...runtime.dispatch import forget_plans
from .counting import close_journals
from .session import recording


@contextmanager
def record(path: str | os.PathLike[str], *, tensors: bool = False) -> Iterator[None]:
    """Write the workloads that run inside a `with` block, and their call counts, to a manifest for `autotune tune`.

    PyTorch serves every call meanwhile, so nothing is built. Other threads count, and so do child processes that start
    inside the block. The manifest is written however the block ends, and an earlier one is kept as `<path>.1`.
    With `tensors`, the values of each workload's first call are saved beside it, and are the ones that are tuned on.
    """
    try:
        with recording(
            path, lambda message: warnings.warn(message, AutotuneWarning, stacklevel=7), keeps_tensors=tensors
        ):
            forget_plans()
            yield
    finally:
        forget_plans()
        close_journals()
