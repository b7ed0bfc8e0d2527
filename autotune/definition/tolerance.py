"""How far a kernel's results may be from the reference's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..core.errors import DefinitionError, suggest
from ..core.workload import TensorSpec, Workload
from .calling import evaluate
from .existing import TILELANG_DEFAULT, check_options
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
_BY_DTYPE |= {"complex64": _BY_DTYPE["float32"], "complex128": _BY_DTYPE["float64"]}
_TF32_MODES, _TF32_STEP = ("tf32", "conv_tf32"), 2**-10


def _default(spec: TensorSpec) -> Tolerance:
    if spec.dtype.startswith("float8"):  # one step, since a near tie may go to either neighbour
        limits = torch.finfo(spec.torch_dtype)
        return Tolerance(limits.eps, limits.eps * limits.smallest_normal, _BY_DTYPE["float16"].scaled)
    return _BY_DTYPE.get(spec.dtype, Tolerance(0, 0))


def tolerances(op: Op, workload: Workload) -> dict[str, Tolerance]:
    """The tolerance of each output and each mutated argument."""
    specs = {**op.output_specs(workload), **{name: workload.tensors[name] for name in op.mutated(workload)}}
    given = declared(op, workload)
    return {name: given.get(name) or _default(spec) for name, spec in specs.items() if spec is not None}


def declared(op: Op, workload: Workload) -> dict[str, Tolerance]:
    """Those that the op's author chose, or else the author of a `@tilelang.autotune` kernel."""
    known = (*op.output_names, *op.mutates)
    given = of_kernels(op) if op.tolerance is None else evaluate(op.tolerance, op.facts(workload))
    if not isinstance(given, Mapping):
        given = dict.fromkeys(known, given)
    for name in given:
        if name not in known:
            raise DefinitionError(f"{op.name}: tolerance names {name!r}; {suggest(name, known)}")
    return {
        name: Tolerance(each, each) if isinstance(each, int | float) else Tolerance(*each)
        for name, each in given.items()
        if each is not None
    }


def allows_tf32(op: Op, workload: Workload, tolerance: Tolerance) -> bool:
    """Whether a kernel may round its operands to TF32. A tolerance below one step of it says that it may not."""
    return tolerance.rtol >= _TF32_STEP and any(workload.statics[each] for each in _TF32_MODES if each in op.modes)


def of_kernels(op: Op) -> tuple[float, float] | None:
    chosen = []
    for template in op.templates:
        options = check_options(kernel := template.tilelang_tuned())
        if options.get("max_mismatched_ratio", 0) > TILELANG_DEFAULT:
            raise DefinitionError(
                f"{op.name}: every element is checked, so max_mismatched_ratio of {template.name} cannot be honoured; "
                "give the op a tolerance= that all elements meet"
            )
        chosen += [kernel] * ("rtol" in options or "atol" in options)
    return (min(each.rtol for each in chosen), min(each.atol for each in chosen)) if chosen else None


def tightened(now: Mapping[str, Sequence[float]], before: Mapping[str, Sequence[float]]) -> bool:
    """Whether a result that passed `before` might fail `now`."""
    return any(
        name not in before or any(new < old for new, old in zip(tolerance, before[name], strict=False))
        for name, tolerance in now.items()
    )
