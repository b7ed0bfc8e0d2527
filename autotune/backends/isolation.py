"""Runs TileLang with none of its side effects, and turns its errors into short ones of ours."""

from __future__ import annotations

import contextlib
import locale
import logging
import os
import re
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import tilelang

from ..core.errors import AutotuneError, BuildError, MachineError

_NOT_THE_SOURCE = re.compile(
    r"signal terminated|died due to signal|Killed|Terminated|Interrupt|Hangup|No space left|quota exceeded|"
    r"out of memory|allocate memory|memory exhausted|temporarily unavailable|Input/output error|Too many open files"
)
# A source's folder is new for each build, and would make equal messages differ.
_TEMPORARY_SOURCE = re.compile(r"/\S*/(?=(?:kernels\.(?:cpp|o)|tvm_kernels\.cu)\b)")
_LIBRARIES = tuple(f"{folder}/" for folder in (Path(tilelang.__file__).parent, Path(__file__).parents[1]))
_one_at_a_time = threading.RLock()  # what is set for TileLang holds for the whole process
os.register_at_fork(after_in_child=lambda: globals().update(_one_at_a_time=threading.RLock()))


@contextmanager
def tilelang_at_work(compiling: bool = False) -> Iterator[None]:
    try:
        with _one_at_a_time, _isolated_tilelang():
            yield
    except Exception as error:
        if isinstance(error, MemoryError) or (isinstance(error, AutotuneError) and not isinstance(error, BuildError)):
            raise
        raise _concise(error, compiling) from error


@contextmanager
def _isolated_tilelang() -> Iterator[None]:
    """Keep TileLang from filling a second cache, and from logging errors that we report."""
    logger, cached = logging.getLogger("tilelang"), tilelang.env.is_cache_enabled()
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    tilelang.disable_cache()
    characters = locale.setlocale(locale.LC_CTYPE)
    with suppress(locale.Error):  # TileLang writes sources in the locale's encoding
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    try:
        yield
    finally:
        locale.setlocale(locale.LC_CTYPE, characters)
        logger.setLevel(level)
        if cached:
            tilelang.enable_cache()


def _concise(error: Exception, compiling: bool) -> BuildError:
    """Compilers' messages come wrapped in the whole source; keep the lines that name the fault."""
    output = str(error).rpartition("Compilation error:")[2].partition("\nCommand: ")[0]
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    is_fault = re.compile(r"error\b[^:]{0,12}:|fatal|undefined reference").search
    faults = [re.sub(r"^/\S+: ", "", line) for line in lines if is_fault(line)]
    text = "; ".join(faults[:3] or lines[-3:])[:1000]
    was_stopped = not lines or "exited with status" in output or _NOT_THE_SOURCE.search(text)
    if compiling and (was_stopped or isinstance(error, OSError)):
        return MachineError(f"the compiler was stopped: {text or 'it gave no reason'}")
    concise = BuildError(text if isinstance(error, BuildError) else f"{type(error).__name__}: {text}")
    whole = _TEMPORARY_SOURCE.sub("", output.strip())
    parts = [whole] * (whole != text) + ([] if compiling else _places(error))
    concise.detail = getattr(error, "detail", "") or "\n".join(parts)
    return concise


def _places(error: Exception) -> list[str]:
    """The lines of the template and its helpers through which the error came."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if each.line and each.filename.endswith(".py") and not _is_library(each.filename)]
    return [f'  File "{each.filename}", line {each.lineno}, in {each.name}\n    {each.line}' for each in own]


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or file == contextlib.__file__
