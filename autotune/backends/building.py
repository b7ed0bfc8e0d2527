"""Builds requests in batches: most of a compiler's time goes to headers, which a batch reads once."""

from __future__ import annotations

import locale
import logging
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import tilelang
import tilelang.language as T
from tilelang.engine.lower import device_codegen_without_compile, host_codegen

from ..core.device import Device
from ..core.errors import AutotuneError, BuildError, MachineError
from ..core.workload import digest
from . import BACKENDS, callbacks, compilers, headers
from .elaborate import Program, elaborate
from .lowering import Lowered, lower, lower_program
from .request import Descriptor, Request

_NOT_THE_SOURCE = re.compile(
    r"signal terminated|died due to signal|Killed|Terminated|Interrupt|Hangup|No space left|quota exceeded|"
    r"out of memory|allocate memory|memory exhausted|temporarily unavailable|Input/output error|Too many open files"
)
_one_at_a_time = threading.RLock()  # what is set for TileLang holds for the whole process


@dataclass(frozen=True)
class Built:
    """Kernels in one library. The file exists until the next result is asked for."""

    library: Path
    descriptors: dict[Request, Descriptor]


@dataclass(frozen=True)
class Failed:
    request: Request
    error: Exception


def trace(request: Request) -> Program:
    with _tilelang_at_work(), BACKENDS[request.device.kind].context(request.device).target:
        return elaborate(request)


def rewritten(request: Request) -> str:
    """A hash of the code that registered callbacks make of a program. Only running them tells what they do."""
    with _tilelang_at_work():
        kernel = lower(request)
        with kernel.passes():
            sources = [device_codegen_without_compile(kernel.device_module, kernel.context).inspect_source()]
            if request.device.kind == "cuda":
                sources.append(host_codegen(kernel.host_module, kernel.context).inspect_source())
    return digest(sources)


def build(
    requests: Sequence[Request], on_step: Callable[[Sequence[Request]], None] = lambda requests: None
) -> Iterator[Built | Failed]:
    """Every request appears in one result. `on_step` is told which ones to blame if the next step never ends."""
    device = requests[0].device
    BACKENDS[device.kind].require_compiler()
    groups: dict[str, list[tuple[Request, Lowered]]] = {}
    alike: dict[tuple[str, ...], list[Request]] = {}  # configs that trace to one program share its binary
    for request in requests:
        on_step([request])
        try:
            if (identity := _identity(request)) not in alike:
                with _tilelang_at_work():
                    lowered = lower(request)
                is_alone = callbacks.rewrite_code(device.kind)
                groups.setdefault(str(identity) if is_alone else lowered.options, []).append((request, lowered))
            alike.setdefault(identity, []).append(request)
        except Exception as error:
            yield Failed(request, error)
    pending, broken = list(groups.values()), cache(partial(_fault_of_compiler, device))
    while pending:
        group = pending.pop()
        served = [(request, index) for index, (first, _) in enumerate(group) for request in alike[_identity(first)]]
        on_step([request for request, _ in served])
        with tempfile.TemporaryDirectory(prefix="autotune-") as folder:
            library = Path(folder, "kernels.so")
            try:
                descriptors = _compile(group[0][0], [lowered for _, lowered in group], library)
            except Exception as error:
                fault = error if isinstance(error, MachineError | MemoryError) else broken()
                if fault or len(group) == 1:
                    yield from (Failed(request, fault or error) for request, _ in served)
                else:  # halve the batch until the bad config is alone
                    pending += [group[: len(group) // 2], group[len(group) // 2 :]]
            else:
                yield Built(library, {request: descriptors[index] for request, index in served})


def _identity(request: Request) -> tuple[str, ...]:
    return request.binary_key(request.program.key), *request.program.include_folders


def _compile(request: Request, group: Sequence[Lowered], library: Path) -> list[Descriptor]:
    """`request` is the group's first."""
    kind, started = request.device.kind, time.time()
    with _tilelang_at_work(compiling=True):
        sources, read = BACKENDS[kind].compile(group, library)
    compiler = BACKENDS[kind].require_compiler()
    own, others = headers.describe(read, request.program.include_folders, compilers.folders(read), started)
    facts = {
        "compiler": compilers.identity(compiler),
        "headers": own,
        "callbacks": callbacks.identity(request),
    }
    hiding = headers.hiding(others, request.program.include_folders)
    shared = {**facts, "built_with": digest(facts), "toolchain": others, "hiding": hiding}
    return [{**kernel.descriptor, **shared, "source": text} for kernel, text in zip(group, sources, strict=True)]


def _fault_of_compiler(device: Device) -> MachineError | None:
    """A compiler that cannot build the plainest kernel has not judged any other."""

    @T.prim_func
    def main(out: T.Tensor((1,), "float32")):  # type: ignore[no-untyped-def, valid-type]
        with T.Kernel(1, threads=32):
            out[0] = 1

    try:
        with tempfile.TemporaryDirectory(prefix="autotune-") as folder, _tilelang_at_work(compiling=True):
            plainest = lower_program(Program(main, ["out"], {}, []), device, "plainest")
            BACKENDS[device.kind].compile([plainest], Path(folder, "kernels.so"))
    except Exception as error:
        return MachineError(f"the compiler cannot build any kernel: {error}")
    return None


@contextmanager
def _tilelang_at_work(compiling: bool = False) -> Iterator[None]:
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
    return BuildError(text if isinstance(error, BuildError) else f"{type(error).__name__}: {text}")
