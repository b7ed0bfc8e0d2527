"""A workload of `conv2d_batch_norm` as its two halves, each in the form that its own family works with."""

from __future__ import annotations

from dataclasses import replace

from autotune import TensorSpec, Workload

from ...batch_norm.problem import Problem as Norm
from .. import reference
from ..problem import layouts as convolution_layouts
from ..problem import problem_of

NORM_TENSORS = ("running_mean", "running_var", "norm_weight", "norm_bias")


def convolution_of(workload: Workload) -> Workload:
    """Without the tensors that `conv2d` lacks."""
    return replace(workload, tensors={name: workload.tensors[name] for name in ("input", "weight", "bias")})


def norm_of(workload: Workload) -> Norm:
    """Its `x` is the convolution's result."""
    tensors, statics = workload.tensors, workload.statics
    return Norm(
        backward=False,
        training=statics["training"],
        activation=statics.get("activation", "relu" if "residual" in tensors else None),
        residual=tensors.get("residual") is not None,
        x=problem_of(workload).out,
        running_mean=tensors["running_mean"],
        running_var=tensors["running_var"],
        weight=tensors["norm_weight"],
        bias=tensors["norm_bias"],
        mean=None,
        rstd=None,
        variance=None,
    )


def layouts(workload: Workload) -> dict[str, TensorSpec]:
    return convolution_layouts(workload) | dict.fromkeys(("residual", "convolved"), problem_of(workload).out)


def cost(workload: Workload) -> tuple[int, int, int]:
    """The least bytes to move, the flops, and the bytes that the two ops move on their own."""
    (size, flops, _), norm = reference.cost(workload), norm_of(workload)
    size += norm.residual * norm.x.nbytes
    return size + norm.training * norm.x.nbytes, flops, size + (2 + norm.training) * norm.x.nbytes
