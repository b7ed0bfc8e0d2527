"""Which CPU configs are valid, and which is the default. No TileLang here."""

from autotune import Device, TensorSpec, Workload

from ...pieces.varying import with_numbers
from ..problem import FormulaOf, problem_of
from ..reduction import Reduction

_WORTH_THREADS = 2**15  # elements


def runs_valid(
    formula_of: FormulaOf, workload: Workload, device: Device, block: int, vector_bytes: int, parallel: bool
) -> bool:
    walk = problem_of(formula_of, with_numbers(workload)).walk(1)
    if block < 1 or vector_bytes not in (16, 32, 64):
        return False
    if block != 1024 and (not walk.is_flat or walk.count < block):  # `block` then changes nothing, so one value will do
        return False
    # TileLang's proof that the tasks are independent overflows at 2^31 elements.
    return not parallel or (device.units > 1 and walk.count >= 4 * block and not walk.is_large)


def runs_default(formula_of: FormulaOf, workload: Workload, device: Device) -> dict[str, int]:
    walk = problem_of(formula_of, with_numbers(workload)).walk(1)
    parallel = device.units > 1 and walk.count >= _WORTH_THREADS and not walk.is_large
    return {"block": 1024, "vector_bytes": 64, "parallel": parallel}


def sums_valid(input: TensorSpec, shape: tuple[int, ...], device: Device, block: int, parallel: bool) -> bool:
    reduction = Reduction.of(input, shape)
    if not 1 <= block <= 1024 or (block > 16 and reduction.run < block):
        return False
    return not parallel or (device.units > 1 and reduction.sums > (1 if reduction.along else block))


def sums_default(workload: Workload, shape: tuple[int, ...], device: Device) -> dict[str, int]:
    input = with_numbers(workload)["input"]
    reduction = Reduction.of(input, shape)
    block = 64 if reduction.run >= (256 if reduction.along else 64) else 16
    parallel = input.numel >= _WORTH_THREADS and sums_valid(input, shape, device, block, parallel=True)
    return {"block": block, "parallel": parallel}
