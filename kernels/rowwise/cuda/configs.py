"""Which CUDA configs are valid for a workload, and which is its default. It does not import TileLang."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from autotune import Device, Workload

from ..problem import Problem, supported
from .teams import across, holding, streaming, vector_of

Config = dict[str, int | bool]


def along_rows(workload: Workload) -> bool:
    return supported(workload) and Problem.of(workload).inner == 1


def across_rows(workload: Workload) -> bool:
    return supported(workload) and Problem.of(workload).inner > 1


def registers_valid(
    workload: Workload, device: Device, steps: int, threads: int, persistent: bool, resident: int, stages: int
) -> bool:
    teams = holding(Problem.of(workload), steps, threads, 1, resident * persistent, stages)
    return (persistent or resident == 1) and teams.fits(device)


def cluster_valid(workload: Workload, device: Device, steps: int, blocks: int) -> bool:
    teams = holding(Problem.of(workload), steps, 0, blocks)
    return teams.lanes >= 128 and teams.fits(device)


def online_valid(workload: Workload, device: Device, steps: int, threads: int, blocks: int) -> bool:
    teams = streaming(Problem.of(workload), steps, threads, blocks)
    return teams.tiles > 1 and teams.fits(device)


def columns_valid(workload: Workload, device: Device, steps: int, threads: int) -> bool:
    return across(Problem.of(workload), steps, threads).fits(device)


def _first_valid(
    valid: Callable[..., bool], workload: Workload, device: Device, configs: Iterable[Config]
) -> Config | None:
    return next((each for each in configs if valid(workload, device, **each)), None)


def _vectors(problem: Problem) -> int:
    return problem.width // vector_of(problem)


def _with_column_sums(problem: Problem) -> Iterator[Config]:
    """One block on a multiprocessor leaves the fewest partial sums. It needs about 64 KB in flight."""
    staged = [(4, 256, 1, 3)] * (_vectors(problem) <= 768) + [(2, 512, 1, 2), (3, 512, 1, 2), (4, 512, 1, 2)]
    for steps, threads, resident, stages in (*staged, (8, 256, 2, 1), (8, 512, 1, 1)):
        yield {"steps": steps, "threads": threads, "persistent": True, "resident": resident, "stages": stages}


def registers_default(workload: Workload, device: Device) -> Config | None:
    """Small blocks overlap their loads and sums best. So a thread takes more of a long row, or of narrow vectors."""
    problem = Problem.of(workload)
    if problem.column_sums:
        return _first_valid(registers_valid, workload, device, _with_column_sums(problem))
    if _vectors(problem) > (2048 if problem.kind == "loss" else 4096):
        return None
    is_narrow = vector_of(problem) * max(spec.itemsize for spec in problem.read) < 16
    steps = (8, 4) if _vectors(problem) > 512 or is_narrow else (4,)
    plain = {"threads": 128, "persistent": False, "resident": 1, "stages": 1}
    return _first_valid(registers_valid, workload, device, ({"steps": each, **plain} for each in steps))


def cluster_default(workload: Workload, device: Device) -> Config | None:
    """A barrier across blocks is slow, so each holds as much as it can. Without one, small shares even out the work."""
    problem = Problem.of(workload)
    if problem.op == "cross_entropy":
        return None
    steps = {1: 16, 2: 8}.get(len(problem.read), 4) if problem.reduces else 4
    configs: Iterable[Config] = ({"steps": steps, "blocks": blocks} for blocks in (8, 4, 2))
    return _first_valid(cluster_valid, workload, device, configs)


def online_default(workload: Workload, device: Device) -> Config | None:
    """A row that is read twice is shared by many blocks, so that few are under way at once, and L2 still has it."""
    problem = Problem.of(workload)
    if problem.column_sums:
        shapes = [(2, 512, 1)]
    elif problem.op == "cross_entropy":
        shapes = [(4, 1024, 1)] * (problem.rows < device.units) + [(8, 256, 1)]
    else:
        shapes = [(4, 256, 8), (4, 1024, 1)]
    configs: Iterable[Config] = (
        {"steps": steps, "threads": threads, "blocks": blocks} for steps, threads, blocks in (*shapes, (2, 128, 1))
    )
    return _first_valid(online_valid, workload, device, configs)


def columns_default() -> Config:
    return {"steps": 32, "threads": 128}


def loses_untuned(workload: Workload, device: Device) -> bool:
    """With a thread for each row, a few long rows leave the card idle. Column sums are slow outside registers."""
    problem = Problem.of(workload)
    if problem.inner > 1:
        return problem.width > 64 and problem.rows < 256 * device.units
    return problem.column_sums > 0 and problem.rows > device.units and registers_default(workload, device) is None
