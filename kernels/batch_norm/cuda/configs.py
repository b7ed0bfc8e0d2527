"""For each CUDA strategy: the workloads that it covers, the configs that are valid, and the default.

A config is valid if it can run and might win. The knobs' values are in search_spaces/batch_norm.yaml.
"""

from autotune import Device, Workload

from ...pieces.sizes import ceil_div
from ..problem import Problem, supported
from .blocks import (
    LONGEST_RUN,
    MOST_STEPS,
    WHOLE,
    WIDEST_LOAD,
    Blocks,
    channel_blocks,
    channels_in_vector,
    column_blocks,
    flat_width,
    grid_blocks,
    grid_teams,
    vector_width,
)

_WIDEST_PLANE = 1024  # of `columns`
_LONGEST_WHOLE = 2**16  # elements of a channel that one block reads twice, by default


def channel_covers(workload: Workload) -> bool:
    """With a plane of 1 each element is a load of its own, which only a short channel can afford."""
    problem = Problem.of(workload)
    return supported(workload) and problem.reduces and (problem.plane > 1 or problem.length <= 1024)


def channel_valid(
    workload: Workload, device: Device, block: int, threads: int, persistent: bool, vector_bytes: int
) -> bool:
    problem = Problem.of(workload)
    if not _launchable(block, threads) or vector_bytes not in (4, 8, 16):
        return False
    blocks = channel_blocks(problem, block, threads, persistent, vector_bytes)
    # Narrow loads only pay where they spread a small channel over more threads.
    widest = vector_width(problem, WIDEST_LOAD, problem.plane)
    if vector_bytes < WIDEST_LOAD and not (persistent and blocks.width < widest):
        return False
    # Every block of the second launch reads all partial sums of its channel. The largest block always may.
    merge_is_cheap = 32 * blocks.splits <= block or block == WHOLE or block >= 2**17
    return _sensible(blocks, block, device, blocks.width) and merge_is_cheap


def channel_default(workload: Workload, device: Device) -> dict[str, int] | None:
    problem = Problem.of(workload)
    if problem.plane < 64 and problem.length > 256 and columns_default(workload, device):
        return None
    vectors = problem.length // vector_width(problem, WIDEST_LOAD, problem.plane)
    whole = (WHOLE, min(max(1 << (vectors // 4).bit_length(), 32), 512), not problem.varies)
    split = [(8192, 256, False), (32768, 256, False), (131072, 256, False)]
    # A channel that cannot stay on chip makes a fixed batch split. One that varies never stays.
    is_long = problem.varies and problem.length > _LONGEST_WHOLE
    for block, threads, persistent in (*split, whole) if is_long else (whole, *split):
        if channel_valid(workload, device, block, threads, persistent, WIDEST_LOAD):
            return {"block": block, "threads": threads, "persistent": persistent, "vector_bytes": WIDEST_LOAD}
    return None


def columns_covers(workload: Workload) -> bool:
    """Where planes are short or allow only narrow loads, a run of adjacent channels loads better than one."""
    problem = Problem.of(workload)
    awkward = vector_width(problem, WIDEST_LOAD, problem.plane) * problem.x.itemsize < WIDEST_LOAD
    return supported(workload) and problem.plane <= (_WIDEST_PLANE if awkward else 64)


def columns_valid(
    workload: Workload, device: Device, resident: int, threads: int, persistent: bool, group: int, least_steps: int
) -> bool:
    problem = Problem.of(workload)
    if not _launchable(resident, threads) or not 1 <= group <= threads or group >= 2 * problem.channels:
        return False
    blocks = column_blocks(problem, device, resident, threads, persistent, group, least_steps)
    if persistent and problem.varies:
        return False
    if least_steps != 1 and blocks == column_blocks(problem, device, resident, threads, persistent, group):
        return False
    row_bytes = group * problem.plane * problem.x.itemsize
    # Narrow rows waste memory sectors, which pays only to keep a channel in one block.
    narrow = row_bytes < (8 if resident == WHOLE else 32) and 2 * group <= problem.channels
    if blocks.stride == 0 or narrow or (row_bytes > 1024 and group > 8):
        return False
    shared = threads * channels_in_vector(blocks) * 16 + group * 20 + 1024
    if shared > device.shared_bytes_per_block or shared * resident > device.shared_bytes_per_unit:
        return False
    if resident != WHOLE and (blocks.room(device) < resident or threads * resident < 256):
        return False
    if resident == WHOLE and blocks.all_steps > MOST_STEPS and blocks.groups < device.units // 2:
        return False  # most of the card would idle for long
    if not problem.reduces:
        return not persistent and (resident == WHOLE) == (blocks.splits == 1)
    if persistent and resident != WHOLE:  # the blocks wait for each other, so all must be on the card at once
        return problem.plane == 1 and blocks.splits > 1 and blocks.count <= device.units * resident
    return _sensible(blocks, resident, device, 1)


def columns_default(workload: Workload, device: Device) -> dict[str, int] | None:
    problem = Problem.of(workload)
    # Wide rows suit the memory, and narrow ones keep the merge short.
    row_bytes = (
        128 if problem.plane > 1 else 256 if problem.x.nbytes > 2**24 else 64 if problem.x.nbytes > 2**21 else 32
    )
    fewest = ceil_div(row_bytes, problem.plane * problem.x.itemsize)
    group = min(1 << (fewest - 1).bit_length(), 1 << (problem.channels - 1).bit_length())
    splitting = [(2, False), (1, False)]
    whole = [(WHOLE, True), (WHOLE, False)]
    fills_card = problem.channels >= group * device.units // 2 or problem.samples <= 1024
    for resident, persistent in whole + splitting if fills_card else splitting + whole:
        for threads in (256, 512, 128, 64, 32, 1024):
            config = {"resident": resident, "threads": threads, "persistent": persistent, "group": group}
            if columns_valid(workload, device, resident, threads, persistent, group, 1):
                return {**config, "least_steps": 1}
    return None


def grid_covers(workload: Workload) -> bool:
    """Asynchronous copies move at least 4 bytes."""
    problem = Problem.of(workload)
    wide_enough = vector_width(problem, WIDEST_LOAD, problem.plane) * problem.x.itemsize >= 4
    return supported(workload) and problem.reduces and problem.plane > 1 and wide_enough and not problem.varies


def grid_valid(workload: Workload, device: Device, block: int, threads: int, resident: int) -> bool:
    problem = Problem.of(workload)
    if not _launchable(block, threads) or block == WHOLE or resident < 1:
        return False
    if not (teams := grid_teams(problem, device, block, resident)):
        return False
    blocks = grid_blocks(problem, device, teams, threads, resident)
    if blocks.steps < 2 or threads * resident > min(device.threads_per_unit, 1024):
        return False
    if 2 * blocks.span * blocks.width <= block and block > 8192:  # a smaller block gives the same kernel
        return False
    shared = blocks.steps * threads * blocks.width * problem.x.itemsize * problem.operand_count + 1024
    # All blocks must be on the card at once. The driver keeps 1 KiB of shared memory for each.
    if shared > device.shared_bytes_per_block or (shared + 1024) * resident > device.shared_bytes_per_unit:
        return False
    return blocks.room(device) >= resident


def grid_default(workload: Workload, device: Device) -> dict[str, int] | None:
    """Few, large blocks: each round costs a wait for the team. It only starts a search, since `channel` comes first."""
    for block in (65536, 49152, 32768, 24576):
        if grid_valid(workload, device, block, 256, 1):
            return {"block": block, "threads": 256, "resident": 1}
    return None


def flat_covers(workload: Workload) -> bool:
    return supported(workload) and not Problem.of(workload).reduces


def flat_valid(workload: Workload, device: Device, block: int, threads: int, persistent: bool) -> bool:
    problem = Problem.of(workload)
    if not _launchable(block, threads):
        return False
    steps = block // (threads * flat_width(problem))
    return 1 <= steps <= 8 and not (persistent and problem.x.numel <= block * device.units)


def flat_default(workload: Workload, device: Device) -> dict[str, int] | None:
    if Problem.of(workload).plane == 1 and columns_default(workload, device):
        return None
    return {"block": 1024 if flat_width(Problem.of(workload)) < 8 else 2048, "threads": 256, "persistent": False}


def _launchable(block: int, threads: int) -> bool:
    """A manifest can give a knob any value."""
    return block >= 0 and 0 < threads <= 1024 and threads % 32 == 0


def _sensible(blocks: Blocks, block: int, device: Device, lanes: int) -> bool:
    """What `channel` and `columns` share. `lanes` is how many elements of a vector go into one sum."""
    if (block == WHOLE) != (blocks.splits == 1):
        return False
    if blocks.stride >= 2 * blocks.span and blocks.threads > 32:  # most threads would idle
        return False
    if blocks.persistent:
        return block == WHOLE and blocks.room(device) > 0 and not blocks.problem.varies
    if block == WHOLE and blocks.tiles == 1 and not blocks.problem.varies:  # the persistent kernel, but reading twice
        return False
    return blocks.all_steps * lanes <= LONGEST_RUN and blocks.room(device) > 0
