"""The workloads that serve calls whose sizes vary. No TileLang here.

Dimensions that continue each other in every tensor become one, and the outermost of those varies. So without
broadcasting one workload stands for all shapes, and with a bias one stands for all numbers of rows.
"""

from collections.abc import Sequence
from dataclasses import replace

from autotune import TensorSpec, Workload

from ..pieces.varying import as_rows
from . import layout
from .problem import FormulaOf, problem_of
from .reduction import Reduction


def varied(formula_of: FormulaOf, workload: Workload) -> Workload | None:
    problem = problem_of(formula_of, workload)
    shape, specs = problem.shape, {name: spec for name, spec in workload.present.items() if spec.ndim}
    if problem.count == 1 or not all(_broadcasts(spec, shape) for spec in specs.values()):
        return None
    strides = [layout.broadcast_strides(spec, shape) for spec in specs.values()]
    groups: list[list[int]] = []  # of axes, the outermost first
    for axis in (axis for axis in reversed(problem.order) if shape[axis] > 1):
        if groups and all(each[groups[-1][-1]] == shape[axis] * each[axis] for each in strides):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    views = {name: layout.merged(spec, shape, groups) for name, spec in specs.items()}
    dynamic = {name: {0: "rows" if len(groups) > 1 else "count"} for name, view in views.items() if view.shape[0] > 1}
    if not all(_can_grow(views[name], problem.count) for name in dynamic):
        return None
    found = replace(workload, tensors={**workload.tensors, **views}, dynamic=dynamic)
    return None if any(spec.strides for spec in problem_of(formula_of, found).outputs.values()) else found


def varied_sum(workload: Workload, input: TensorSpec, shape: tuple[int, ...]) -> Workload | None:
    """A sum over rows, as a bias's gradient is."""
    kept = shape[next((axis for axis, size in enumerate(shape) if size > 1), len(shape)) :]
    if not kept or kept != input.shape[-len(kept) :] or (rows := as_rows(input, len(kept))) is None:
        return None
    if rows.shape[0] == 1 or rows.element_strides[-1] != 1 or not _can_grow(rows, input.numel):
        return None
    if Reduction.of(rows, kept).along:  # a kernel would load several rows as one vector, which must divide their number
        return None
    return replace(workload, tensors={"input": rows}, statics={"shape": kept}, dynamic={"input": {0: "rows"}})


def _broadcasts(spec: TensorSpec, shape: Sequence[int]) -> bool:
    """An argument that the formula does not read may have any shape."""
    pairs = zip(reversed(spec.shape), reversed(shape), strict=False)
    return spec.ndim <= len(shape) and all(own in (1, full) for own, full in pairs)


def _can_grow(view: TensorSpec, count: int) -> bool:
    """Whether its strides stay as they are with more rows, and the whole range keeps within 32-bit indices."""
    rows, pitch = view.shape[0], view.element_strides[0]
    most, row = 1 << (rows - 1).bit_length(), view.extent - (rows - 1) * pitch
    return (pitch == 0 or pitch >= row) and not layout.needs_64_bits(most * (count // rows), most * max(pitch, row))
