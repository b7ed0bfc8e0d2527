"""The pointwise strategies, and which configs are valid. Kernels are named, so TileLang is not imported."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import autotune

from ..passes import PASS_CONFIGS
from ..spaces import space_file
from . import checking, generic
from .formula import Formula
from .problem import Problem

FormulaOf = Callable[[Any], Formula]
"""From a workload. It may look at static arguments, ranks and dtypes, but not at sizes."""

WORTH_THREADS = 2**15  # elements, on a CPU
_MOST_STEPS = 8


def always(formula: Formula) -> FormulaOf:
    return lambda workload: formula


def _problem(formula_of: FormulaOf, workload: Any) -> Problem:
    return Problem.of(formula_of(workload), workload)


def _params(formula_of: FormulaOf, workload: Any) -> dict[str, Any]:
    return {"formula": formula_of(workload)}


def _covers(formula_of: FormulaOf, workload: Any) -> bool:
    return _problem(formula_of, workload).is_supported


def _cuda_valid(
    formula_of: FormulaOf, workload: Any, device: Any, block: int, threads: int, vector_bytes: int, persistent: bool
) -> bool:
    if vector_bytes not in (4, 8, 16) or not 0 < threads <= 1024 or threads % 32:
        return False
    problem = _problem(formula_of, workload)
    width = problem.width(vector_bytes)
    steps, rest = divmod(block, threads * width)
    if rest or not 1 <= steps <= _MOST_STEPS or (steps > 1 and problem.count < block):
        return False
    if vector_bytes < 16 and width == problem.width(2 * vector_bytes):
        return False
    return not persistent or problem.count > block * device.units * (device.threads_per_unit // threads)


def _cuda_default(formula_of: FormulaOf, workload: Any, device: Any) -> dict[str, Any]:
    """Two loads in flight for each thread, once there is enough to fill the card."""
    problem = _problem(formula_of, workload)
    width = problem.width(16)
    steps = 2 if problem.count >= 2 * width * device.units * device.threads_per_unit else 1
    return {"block": 128 * width * steps, "threads": 128, "vector_bytes": 16, "persistent": False}


def _cpu_valid(
    formula_of: FormulaOf, workload: Any, device: Any, block: int, vector_bytes: int, parallel: bool
) -> bool:
    walk = _problem(formula_of, workload).walk(1)
    if block < 1 or vector_bytes not in (16, 32, 64):
        return False
    if block != 1024 and (not walk.is_flat or walk.count < block):  # a run is then the unit of work
        return False
    # TileLang's proof that the tasks are independent overflows at 2^31 elements.
    return not parallel or (device.units > 1 and walk.count >= 4 * block and not walk.is_large)


def _cpu_default(formula_of: FormulaOf, workload: Any, device: Any) -> dict[str, Any]:
    walk = _problem(formula_of, workload).walk(1)
    parallel = device.units > 1 and walk.count >= WORTH_THREADS and not walk.is_large
    return {"block": 1024, "vector_bytes": 64, "parallel": parallel}


def _generic_default(formula_of: FormulaOf, workload: Any, device: Any) -> dict[str, Any]:
    problem = _problem(formula_of, workload)
    return generic.form_of(problem.walk(problem.width(16) if device.kind == "cuda" else 1))


def _generic_sizes(formula_of: FormulaOf, workload: Any, width: int) -> dict[str, int]:
    return generic.sizes_of(_problem(formula_of, workload).walk(width))


def _generic_layouts(workload: Any) -> dict[str, autotune.TensorSpec]:
    """A generic program takes vectors as contiguous."""
    return {name: spec.packed() for name, spec in workload.present.items() if spec.ndim == 1 and spec.strides}


def templates(formula_of: FormulaOf) -> list[autotune.Template]:
    def template(device: str, kernel: str, **callbacks: Callable[..., Any]) -> autotune.Template:
        is_generic = "generic" in callbacks
        bound: dict[str, Any] = {name: partial(callback, formula_of) for name, callback in callbacks.items()}
        return autotune.Template(
            f"{__package__}.{device}:{kernel}",
            device=device,
            space=None if is_generic else space_file("pointwise"),
            params=partial(_params, formula_of),
            covers=partial(_covers, formula_of),
            strided=True,
            layouts=_generic_layouts if is_generic else None,
            pass_configs=PASS_CONFIGS[device],
            **bound,
        )

    return [
        template("cuda", "tiles", valid=_cuda_valid, default=_cuda_default),
        template("cpu", "runs", valid=_cpu_valid, default=_cpu_default),
        *(template(device, "generic", default=_generic_default, generic=_generic_sizes) for device in ("cuda", "cpu")),
    ]


def output(formula_of: FormulaOf, name: str, workload: Any) -> autotune.TensorSpec | None:
    return _problem(formula_of, workload).outputs.get(name)


def cost(formula_of: FormulaOf, workload: Any) -> tuple[int, int]:
    """A function such as `exp` counts as one operation."""
    problem = _problem(formula_of, workload)
    return problem.nbytes, problem.count * problem.formula.operations


def _tolerance(formula_of: FormulaOf, workload: Any) -> Any:
    return checking.tolerance(_problem(formula_of, workload).dtypes["out"])


def options(formula_of: FormulaOf) -> dict[str, Any]:
    """What the built-in ops with one result, `out`, declare alike."""
    return {
        "outputs": {"out": partial(output, formula_of, "out")},
        "zeros_if_empty": True,
        "tolerance": partial(_tolerance, formula_of),
        "reference_dtype": torch.float32,
        "cost": partial(cost, formula_of),
    }
