"""What a CUDA kernel takes of the card. It comes from the run of nvcc that builds it, and is no part of any key.

A program may launch several device functions, and each has these numbers. One that is not known is None.

- `blocks` in its grid, and `threads` in a block. They are not known if they depend on a dynamic size.
- `registers` of a thread.
- `spill_bytes` that a thread's code stores for want of registers, and the `stack_bytes` that it has in local memory.
- `shared_bytes` of a block, static and dynamic together.
"""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..core.device import Device
from ..core.errors import BuildError

Resources = dict[str, Any]

_MOST_THREADS, _MOST_BLOCKS_PER_UNIT, _WARP = 1024, 32, 32
_REGISTERS_AT_ONCE = 8  # a thread gets them in such lots


class LaunchError(BuildError):
    """The card cannot launch the program."""

    def __init__(self, message: str, features: dict[str, float]) -> None:
        super().__init__(message)
        self.features = features


@contextmanager
def assembler_log() -> Iterator[list[str]]:
    """Collects what ptxas says. TileLang asks it for that only when it is verbose, and then logs the answer."""
    from tilelang import env
    from tilelang.contrib.nvcc import logger

    messages: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    switch = vars(type(env))["TILELANG_DEFAULT_VERBOSE"]
    was_forced, level, was_disabled, floor = switch._forced_value, logger.level, logger.disabled, logger.manager.disable
    env.TILELANG_DEFAULT_VERBOSE, logger.disabled = "1", False
    logging.disable(min(floor, logging.DEBUG))
    logger.setLevel(logging.INFO)
    logger.addFilter(keep)
    try:
        yield messages
    finally:
        logger.removeFilter(keep)
        logger.setLevel(level)
        logging.disable(floor)
        env.TILELANG_DEFAULT_VERBOSE, logger.disabled = was_forced, was_disabled


def of_launches(device_module: Any, log: str) -> list[Resources]:
    functions = {str(function.attrs["global_symbol"]): function for function in device_module.functions.values()}
    return [_of_function(name, functions[name].attrs, log) for name in sorted(functions)]


def _of_function(name: str, attributes: Any, log: str) -> Resources:
    section = log.partition(f"Compiling entry function '{name}'")[2].partition("Compiling entry function")[0]

    def reported(pattern: str) -> int | None:
        return int(found[1]) if (found := re.search(pattern, section)) else None

    def extent(prefix: str) -> int | None:
        extents = dict(attributes.get("thread_extent") or {})
        sizes = [_constant(size) for axis, size in extents.items() if str(axis).startswith(prefix)]
        return None if None in sizes else math.prod(filter(None, sizes))

    dynamic = _constant(attributes.get("dyn_shared_memory_buf", 0))
    return {
        "name": name,
        "blocks": extent("blockIdx"),
        "threads": extent("threadIdx"),
        "registers": reported(r"Used (\d+) registers"),
        "spill_bytes": reported(r"(\d+) bytes spill stores"),
        "stack_bytes": reported(r"(\d+) bytes stack frame"),
        "shared_bytes": None if dynamic is None else dynamic + (reported(r"(\d+) bytes smem") or 0),
    }


def _constant(size: Any) -> int | None:
    value = getattr(size, "value", size)
    return value if isinstance(value, int) else None


def peaks(launches: Sequence[Mapping[str, Any]]) -> Resources:
    """The most that any of a program's launches takes. A CPU kernel has none."""
    names = ("registers", "spill_bytes", "shared_bytes", "blocks", "threads")
    return {name: max((each[name] for each in launches if each.get(name) is not None), default=None) for name in names}


def features(launches: Sequence[Mapping[str, Any]], device: Device) -> dict[str, float]:
    """The peaks that are known, and `waves`: the blocks, over those that the card holds at once."""
    known = {name: value for name, value in peaks(launches).items() if value is not None}
    sized = (each for each in launches if each.get("blocks") and each.get("threads"))
    waves = [each["blocks"] / (device.units * held) for each in sized if (held := _blocks_per_unit(each, device))]
    return known | ({"waves": round(max(waves), 4)} if waves else {})


def require_launchable(launches: Sequence[Mapping[str, Any]], device: Device) -> None:
    """By what is known. Before nvcc has run, that is the threads and the dynamic shared memory."""
    for launch in launches:
        for needed, what, limit in (
            (launch.get("shared_bytes"), "bytes of shared memory", device.shared_bytes_per_block),
            (launch.get("threads"), "threads", _MOST_THREADS),
            (_registers_of_block(launch), "registers", device.registers_per_unit),
        ):
            if needed and needed > limit:
                raise LaunchError(f"needs {needed} {what}, and a block has {limit}", features(launches, device))


def _registers_of_block(launch: Mapping[str, Any]) -> int:
    return _round_up(launch.get("registers") or 0, _REGISTERS_AT_ONCE) * _round_up(launch.get("threads") or 0, _WARP)


def _blocks_per_unit(launch: Mapping[str, Any], device: Device) -> int:
    reserved = device.shared_bytes_per_unit - device.shared_bytes_per_block  # by CUDA, for each block
    return min(
        _MOST_BLOCKS_PER_UNIT,
        device.threads_per_unit // _round_up(launch["threads"], _WARP),
        device.registers_per_unit // max(_registers_of_block(launch), 1),
        device.shared_bytes_per_unit // max((launch.get("shared_bytes") or 0) + reserved, 1),
    )


def _round_up(count: int, lot: int) -> int:
    return -(-count // lot) * lot
