"""What the kernels know of a call. It does not import TileLang.

Every op sees its input as (outer, width, inner), and a row runs along `width`. A kernel takes `outer` at run time, so
one binary serves any number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from autotune import TensorSpec, Workload

from ..pieces.sizes import FLOATS
from ..pieces.varying import as_rows, with_numbers

Kind = Literal["norm", "softmax", "loss"]
PARAMETERS = ("weight", "bias")
"""The arguments that have an element for each column."""
STATISTICS = ("mean", "rstd", "peak", "log_sum")
"""What a forward pass saves of each row, in float32."""


def kind_of(op: str) -> Kind:
    return "norm" if "norm" in op else "softmax" if "softmax" in op else "loss"


def implied_dim(dim: int | None, ndim: int) -> int:
    """Counted from the end. For None it is what `F.softmax` takes."""
    dim = (0 if ndim in (0, 1, 3) else 1) if dim is None else dim
    return dim - max(ndim, 1) if dim >= 0 else dim


def first_of(workload: Workload) -> TensorSpec:
    """The tensor whose rows are reduced."""
    return workload.tensors.get("input") or workload["out"]


def row_axes(workload: Workload) -> tuple[int, int]:
    """Where the dimensions that make a row start and stop."""
    ndim, kind = first_of(workload).ndim, kind_of(workload.op)
    if kind == "norm":
        return ndim - len(workload["normalized_shape"]), ndim
    start = max(ndim + workload["dim"], 0) if kind == "softmax" else int(ndim > 1)
    return start, start + 1


def _dtype(given: torch.dtype | None, otherwise: str) -> str:
    return otherwise if given is None else TensorSpec((), given).dtype  # type: ignore[arg-type]


def outputs_of(workload: Workload) -> dict[str, TensorSpec | None]:
    """Each is contiguous, as PyTorch's are."""
    op, first, given = workload.op, first_of(workload), {**workload.tensors, **workload.statics}
    start, stop = row_axes(workload)
    rows = (*first.shape[:start], *first.shape[stop:])

    def like_first(dtype: torch.dtype | None) -> TensorSpec:
        return TensorSpec(first.shape, _dtype(dtype, first.dtype))

    if op.endswith("backward"):
        weight, bias_dtype, copy_dtype = map(given.get, ("weight", "bias_dtype", "copy_dtype"))
        return {
            "grad_input": like_first(given.get("input_dtype")),
            "grad_weight": weight.packed() if weight and given.get("with_grad_weight") else None,
            "grad_bias": bias_dtype and TensorSpec(first.shape[start:], bias_dtype),
            "grad_copy": copy_dtype and like_first(copy_dtype),
        }
    if kind_of(op) == "softmax":
        return {"out": like_first(given["dtype"])}
    total = first
    if residual := given.get("residual"):
        total = like_first(torch.promote_types(first.torch_dtype, residual.torch_dtype))
    wide = "float64" if total.dtype == "float64" else "float32"
    saved = dict.fromkeys(STATISTICS, TensorSpec(rows, wide))
    shape = first.shape if kind_of(op) == "norm" else rows if given["reduction"] == "none" else ()
    out = TensorSpec(shape, _dtype(given["out_dtype"], total.dtype))
    divisor = TensorSpec((), wide) if given.get("reduction") == "mean" else None
    return {"out": out, "sum": residual and total, "divisor": divisor, **saved}


@dataclass(frozen=True)
class Problem:
    op: str
    specs: Mapping[str, TensorSpec]  # the arguments and the outputs that this call has
    statics: Mapping[str, Any]
    outer: int  # the most that it must serve. Only the choice of a config may depend on it
    width: int
    inner: int

    @classmethod
    def of(cls, workload: Workload) -> Problem:
        workload = with_numbers(workload)
        shape, (start, stop) = first_of(workload).shape, row_axes(workload)
        specs = {name: spec for name, spec in (outputs_of(workload) | workload.present).items() if spec}
        sizes = map(math.prod, (shape[:start], shape[start:stop], shape[stop:]))
        return cls(workload.op, specs, workload.statics, *sizes)

    def has(self, name: str) -> bool:
        return name in self.specs

    @property
    def kind(self) -> Kind:
        return kind_of(self.op)

    @property
    def is_backward(self) -> bool:
        return self.op.endswith("backward")

    @property
    def rows(self) -> int:
        return self.outer * self.inner

    @property
    def has_probabilities(self) -> bool:
        """Whether a loss's target has one for each class, and not a class for each row."""
        return self.has("target") and self.specs["target"].torch_dtype.is_floating_point

    @property
    def read(self) -> list[TensorSpec]:
        """The arguments that have an element for each of the input's."""
        if self.kind == "loss":
            names = ["input", "target"] if self.has_probabilities else ["input"]
        else:
            names = ["grad_out", "grad_sum", "input", "residual", *["out"] * self.is_backward]
        return [self.specs[name] for name in names if self.has(name)]

    @property
    def written(self) -> list[TensorSpec]:
        """The outputs that do."""
        names = ("grad_input", "grad_copy") if self.is_backward else () if self.kind == "loss" else ("out", "sum")
        return [self.specs[name] for name in names if self.has(name)]

    @property
    def parameters(self) -> list[TensorSpec]:
        return [self.specs[name] for name in PARAMETERS if self.has(name)]

    @property
    def column_sums(self) -> int:
        """How many outputs are sums over all rows, with an element for each column."""
        return self.has("grad_weight") + self.has("grad_bias")

    @property
    def has_total(self) -> bool:
        """Whether the rows' results are added up into one."""
        return self.op == "cross_entropy" and self.statics["reduction"] != "none"

    @property
    def reduces(self) -> bool:
        """The gradient of a plain loss needs no sum over a row: the forward pass has saved them."""
        if self.kind != "loss" or not self.is_backward:
            return True
        return self.has_probabilities or (self.has("weight") and self.statics["label_smoothing"] > 0)


def supported(workload: Workload) -> bool:
    problem = Problem.of(workload)
    dtypes = [spec.dtype for name, spec in problem.specs.items() if name != "target" or problem.has_probabilities]
    return all(dtype in FLOATS for dtype in dtypes) and max(problem.rows, problem.width * problem.inner) <= 2**30


def _flattened(workload: Workload) -> dict[str, TensorSpec] | None:
    """Those tensors that have `outer`, with one dimension for it."""
    start, _ = row_axes(workload)
    is_reduced = workload.statics.get("reduction", "none") != "none"
    skipped = (*PARAMETERS, "divisor", *["grad_out"] * is_reduced)
    if start == 0:
        return None
    views = {}
    for name, spec in workload.present.items():
        if name not in skipped:
            view = as_rows(spec, spec.ndim - start)
            if view is None or not _can_grow(view):
                return None
            views[name] = view
    return views


def _can_grow(view: TensorSpec) -> bool:
    """Whether its strides stay as they are with more rows."""
    pitch = view.element_strides[0]
    return pitch == 0 or pitch >= view.extent - (view.shape[0] - 1) * pitch


def varied(workload: Workload) -> Workload | None:
    if (flat := _flattened(workload)) is None:
        return None
    return replace(workload, tensors={**workload.tensors, **flat}, dynamic={name: {0: "rows"} for name in flat})


def plainest(workload: Workload) -> Workload | None:
    flat = None if workload.varies else _flattened(workload)
    return None if flat is None else replace(workload, tensors={**workload.tensors, **flat})
