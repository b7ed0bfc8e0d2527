"""How far a kernel's results may be from the reference's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..errors import DefinitionError, suggest
from ..workload import Workload
from .calling import evaluate
from .op import Op


class Tolerance(NamedTuple):
    """An element passes within `rtol * |expected| + atol + scaled * (root mean square of all expected)`."""

    rtol: float
    atol: float
    scaled: float = 0.0


# Scaled, because a fixed atol would pass all zeros as a softmax, and fail a right sum of many terms.
_BY_DTYPE = {
    "float64": Tolerance(1e-9, 0, 1e-9),
    "float32": Tolerance(1e-4, 0, 1e-4),
    "float16": Tolerance(4e-3, 0, 4e-3),
    "bfloat16": Tolerance(2e-2, 0, 2e-2),
}
_EXACT = Tolerance(0, 0)


def tolerances(op: Op, workload: Workload) -> dict[str, Tolerance]:
    """The tolerance of each output and each mutated argument."""
    specs = {**op.output_specs(workload), **{name: workload.tensors[name] for name in op.mutated(workload)}}
    declared = evaluate(op.tolerance, op.facts(workload))
    if not isinstance(declared, Mapping):
        declared = dict.fromkeys(specs, declared)
    known = (*op.output_names, *op.mutates)
    for name in declared:
        if name not in known:
            raise DefinitionError(f"{op.name}: tolerance names {name!r}; {suggest(name, known)}")
    chosen = {}
    for name, spec in specs.items():
        if spec is None:
            continue
        given = declared.get(name)
        if given is None:
            chosen[name] = _BY_DTYPE.get(spec.dtype, _EXACT)
        else:
            chosen[name] = Tolerance(given, given) if isinstance(given, int | float) else Tolerance(*given)
    return chosen


def tightened(now: Mapping[str, Tolerance], before: Mapping[str, list[float]]) -> bool:
    """Whether a result that passed `before` might fail `now`."""
    return any(
        name not in before or any(new < old for new, old in zip(tolerance, before[name], strict=False))
        for name, tolerance in now.items()
    )
