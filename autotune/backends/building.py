"""Builds programs in batches: most of a compiler's time goes to headers, which a batch reads once."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import tilelang.language as T

from ..core import timeline
from ..core.device import Device
from ..core.errors import MachineError
from ..core.workload import digest
from . import BACKENDS, callbacks, compilers, headers
from .isolation import tilelang_at_work
from .lowering import Lowered, lower
from .program import Descriptor, Program


@dataclass(frozen=True)
class Built:
    """Kernels in one library. The file exists until the next result is asked for."""

    library: Path
    descriptors: dict[Program, Descriptor]


@dataclass(frozen=True)
class Failed:
    program: Program
    error: Exception


def build(
    programs: Sequence[Program], on_step: Callable[[Sequence[Program]], None] = lambda programs: None
) -> Iterator[Built | Failed]:
    """Every program appears in one result. `on_step` is told which ones to blame if the next step never ends."""
    if not programs:
        return
    device = programs[0].device
    BACKENDS[device.kind].require_compiler()
    groups: dict[str, list[tuple[Program, Lowered]]] = {}
    alike: dict[tuple[str, ...], list[Program]] = {}  # configs that trace to one program share its binary
    for program in programs:
        on_step([program])
        try:
            if (identity := _identity(program)) not in alike:
                with timeline.span("lower", program=program.key), tilelang_at_work():
                    lowered = lower(program)
                is_alone = callbacks.rewrite_code(device.kind)
                groups.setdefault(str(identity) if is_alone else lowered.options, []).append((program, lowered))
            alike.setdefault(identity, []).append(program)
        except Exception as error:
            yield Failed(program, error)
    pending, broken = list(groups.values()), cache(partial(_fault_of_compiler, device))
    while pending:
        group = pending.pop()
        served = [(program, index) for index, (first, _) in enumerate(group) for program in alike[_identity(first)]]
        on_step([program for program, _ in served])
        with tempfile.TemporaryDirectory(prefix="autotune-") as folder:
            library = Path(folder, "kernels.so")
            try:
                descriptors = _compile(group[0][0], [lowered for _, lowered in group], library)
            except Exception as error:
                fault = error if isinstance(error, MachineError | MemoryError) else broken()
                if fault or len(group) == 1:
                    yield from (Failed(program, fault or error) for program, _ in served)
                else:  # halve the batch until the bad config is alone
                    pending += [group[: len(group) // 2], group[len(group) // 2 :]]
            else:
                yield Built(library, {program: descriptors[index] for program, index in served})


def _identity(program: Program) -> tuple[str, ...]:
    return program.binary_key, *program.include_folders


def _compile(program: Program, group: Sequence[Lowered], library: Path) -> list[Descriptor]:
    """`program` is the group's first."""
    kind, started = program.device.kind, time.time()
    with timeline.span("compile", programs=len(group)), tilelang_at_work(compiling=True):
        sources, read = BACKENDS[kind].compile(group, library)
    compiler = BACKENDS[kind].require_compiler()
    own, others = headers.describe(read, program.include_folders, compilers.folders(read), started)
    facts = {
        "compiler": compilers.identity(compiler),
        "headers": own,
        "callbacks": callbacks.identity(kind, lambda: program),
    }
    hiding = headers.hiding(others, program.include_folders)
    shared = {**facts, "built_with": digest(facts), "arch": program.device.arch, "toolchain": others, "hiding": hiding}
    return [{**kernel.descriptor, **shared, "source": text} for kernel, text in zip(group, sources, strict=True)]


def _fault_of_compiler(device: Device) -> MachineError | None:
    """A compiler that cannot build the plainest kernel has not judged any other."""

    @T.prim_func
    def main(out: T.Tensor((1,), "float32")):  # type: ignore[no-untyped-def, valid-type]
        with T.Kernel(1, threads=32):
            out[0] = 1

    try:
        with tempfile.TemporaryDirectory(prefix="autotune-") as folder, tilelang_at_work(compiling=True):
            plainest = lower(Program(main, "plainest", device, ["out"]))
            BACKENDS[device.kind].compile([plainest], Path(folder, "kernels.so"))
    except Exception as error:
        return MachineError(f"the compiler cannot build any kernel: {error}")
    return None
