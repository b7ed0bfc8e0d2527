"""Builds requests in batches: most of a compiler's time goes to headers, which a batch reads once."""

from __future__ import annotations

import logging
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tilelang

from ..errors import AutotuneError, BuildError
from . import BACKENDS
from .lowering import Lowered, lower
from .request import Descriptor, Request


@dataclass(frozen=True)
class Built:
    """Kernels in one library. The file exists until the next result is asked for."""

    library: Path
    descriptors: dict[Request, Descriptor]


@dataclass(frozen=True)
class Failed:
    request: Request
    error: Exception


def build(
    requests: Sequence[Request], on_step: Callable[[Sequence[Request]], None] = lambda requests: None
) -> Iterator[Built | Failed]:
    """Every request appears in one result. `on_step` is told which ones to blame if the next step never ends."""
    BACKENDS[requests[0].device.kind].require_compiler()
    groups: dict[str, list[Lowered]] = {}
    for request in requests:
        on_step([request])
        try:
            with _isolated_tilelang():
                lowered = lower(request)
        except Exception as error:
            yield Failed(request, _as_build_error(error))
        else:
            groups.setdefault(lowered.options, []).append(lowered)
    pending = list(groups.values())
    while pending:
        group = pending.pop()
        on_step([kernel.request for kernel in group])
        with tempfile.TemporaryDirectory(prefix="autotune-") as folder:
            library = Path(folder, "kernels.so")
            try:
                with _isolated_tilelang():
                    sources = BACKENDS[group[0].request.device.kind].compile(group, library)
            except Exception as error:
                if len(group) == 1:
                    yield Failed(group[0].request, _as_build_error(error))
                else:  # halve the batch until the bad config is alone
                    pending += [group[: len(group) // 2], group[len(group) // 2 :]]
            else:
                pairs = zip(group, sources, strict=True)
                yield Built(library, {kernel.request: {**kernel.descriptor, "source": text} for kernel, text in pairs})


@contextmanager
def _isolated_tilelang() -> Iterator[None]:
    """Keep TileLang from filling a second cache, and from logging errors that we report."""
    logger, cached = logging.getLogger("tilelang"), tilelang.env.is_cache_enabled()
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    tilelang.disable_cache()
    try:
        yield
    finally:
        logger.setLevel(level)
        if cached:
            tilelang.enable_cache()


def _as_build_error(error: Exception) -> Exception:
    """Compilers' messages come wrapped in the whole source; keep the lines that name the fault."""
    if isinstance(error, MemoryError) or (isinstance(error, AutotuneError) and not isinstance(error, BuildError)):
        return error
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    faults = [re.sub(r"^/\S+: ", "", line) for line in lines if re.search(r"error\s*:|fatal|undefined reference", line)]
    text = "; ".join(faults[:3] or lines[-3:])[:1000]
    concise = BuildError(text if isinstance(error, BuildError) else f"{type(error).__name__}: {text}")
    concise.__cause__ = error
    return concise
