"""Batch norm's arguments: which are accepted, what they produce, and how manifest rows abbreviate them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autotune import ArgumentError, TensorSpec, Workload

from .activations import ACTIVATIONS
from .problem import AFFINE_FIELDS, per_channel

Spec = TensorSpec | None
Row = dict[str, Any]
"""A manifest row, as YAML gives it."""
Rows = Callable[[Row], list[Row]]
_X_KEYS = ("x_shape", "x_dtype", "x_strides", "x_align")


def check_channels(x: TensorSpec, **tensors: Spec) -> None:
    if x.ndim < 2:
        raise ArgumentError(f"batch norm needs an input of shape (N, C, ...), not {tuple(x.shape)}")
    if not x.torch_dtype.is_floating_point:
        raise ArgumentError(f"batch norm needs a floating-point input, not {x.dtype}")
    for name, spec in tensors.items():
        if spec is not None and spec.shape != (x.shape[1],):
            raise ArgumentError(f"{name} should contain {x.shape[1]} elements in one dimension, not {list(spec.shape)}")
        if spec is not None and spec.dtype not in (x.dtype, "float32" if x.itemsize < 4 else x.dtype):
            raise ArgumentError(f"{name} is {spec.dtype}, which does not go with a {x.dtype} input")


def _check_alike(x: TensorSpec, **tensors: Spec) -> None:
    for name, spec in tensors.items():
        if spec is not None and (spec.shape, spec.dtype) != (x.shape, x.dtype):
            raise ArgumentError(f"{name} is {spec.dtype}{list(spec.shape)}, but the input is {x.dtype}{list(x.shape)}")


def _check_activation(activation: str | None) -> None:
    if activation not in ACTIVATIONS:
        hint = "; use batch_norm_relu" if activation == "relu" else ""
        raise ArgumentError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}{hint}")


def check_forward(
    input: TensorSpec,
    running_mean: Spec,
    running_var: Spec,
    weight: Spec,
    bias: Spec,
    training: bool,
    eps: float,
    residual: Spec = None,
    activation: str = "silu",
) -> None:
    _check_activation(activation)
    if input.numel:  # PyTorch takes an empty input of any shape
        check_channels(input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    _check_alike(input, residual=residual)
    if eps < 0 or (training and eps == 0):
        raise ArgumentError(f"eps must be {'positive in training' if training else 'zero or more'}, not {eps}")
    if (running_mean is None) != (running_var is None):
        raise ArgumentError("running_mean and running_var must either both be None or neither be None")
    if not training and running_mean is None:
        raise ArgumentError("running_mean and running_var must be defined in evaluation mode")
    if training and input.numel and input.numel == input.shape[1]:
        raise ArgumentError(f"Expected more than 1 value per channel when training, got input size {input.shape}")


def check_backward(
    grad_out: TensorSpec,
    x: TensorSpec,
    weight: Spec,
    mean: TensorSpec,
    rstd: Spec,
    variance: Spec,
    out: Spec = None,
    bias: Spec = None,
) -> None:
    check_channels(x, weight=weight, bias=bias, mean=mean, rstd=rstd, variance=variance)
    _check_alike(x, grad_out=grad_out, out=out)
    if (rstd is None) == (variance is None):
        raise ArgumentError("give either rstd or variance")


def check_activation_backward(workload: Workload, x: TensorSpec, residual: Spec, activation: str) -> None:
    _check_activation(activation)
    _check_alike(x, residual=residual)
    check_backward(**{name: spec for name, spec in workload.tensors.items() if name != "residual"})  # type: ignore[arg-type]


def statistic(input: TensorSpec, training: bool) -> Spec:
    if not training:
        return None
    dtype = "float64" if input.dtype == "float64" else "float32"
    return per_channel(input, dtype) if input.ndim > 1 else TensorSpec((0,), dtype)


def affine(input: TensorSpec) -> TensorSpec:
    channels = input.shape[1] if input.ndim > 1 else 0
    return TensorSpec((channels * AFFINE_FIELDS,), "float64" if input.dtype == "float64" else "float32")


def parameter_gradient(x: TensorSpec, weight: Spec) -> TensorSpec:
    return per_channel(x, weight.dtype if weight else "float64" if x.dtype == "float64" else "float32")


def _complete(row: Row, activations: str, names: tuple[str, ...]) -> Row:
    """Per-channel tensors are present and float32, unless the row says otherwise."""
    shape = row.get(f"{activations}_shape")
    if not isinstance(shape, tuple) or len(shape) < 2:
        return row
    dtype = "float64" if row.get(f"{activations}_dtype", row["dtypes"]) == "float64" else "float32"
    return {**{f"{name}_shape": (shape[1],) for name in names}, **{f"{name}_dtype": dtype for name in names}, **row}


def _both_modes(row: Row) -> list[Row]:
    return [row] if "training" in row else [{**row, "training": mode} for mode in (True, False)]


def _also_takes(*keys: str) -> Callable[[Rows], Rows]:
    """Tells the JSON Schema, and the hints for a misspelt key, what a row may hold beside the op's arguments."""

    def mark(rows: Rows) -> Rows:
        vars(rows)["other_keys"] = keys
        return rows

    return mark


@_also_takes(*_X_KEYS)
def forward_rows(row: Row) -> list[Row]:
    """Rows call the input `x`, as TileOPs does."""
    if both := next((key for key in _X_KEYS if key in row and f"input{key[1:]}" in row), None):
        raise ArgumentError(f"{both} and input{both[1:]} are the same; remove one")
    row = {f"input{key[1:]}" if key.startswith("x_") else key: value for key, value in row.items()}
    return _both_modes(_complete(row, "input", ("running_mean", "running_var", "weight", "bias")))


def _like(row: Row, source: str, name: str) -> Row:
    return {f"{name}_{key}": row[f"{source}_{key}"] for key in ("shape", "dtype") if f"{source}_{key}" in row}


def _with_residual(rows: Rows, row: Row, like: str) -> list[Row]:
    """`residual: true` stands for a tensor like the input."""
    if not isinstance(row.get("residual"), bool):
        return rows(row)
    rest = {key: value for key, value in row.items() if key != "residual"}
    return [_like(each, like, "residual") | each if row["residual"] else each for each in rows(rest)]


@_also_takes(*_X_KEYS, "residual")
def fused_rows(row: Row) -> list[Row]:
    return _with_residual(forward_rows, row, "input")


@_also_takes("residual")
def activation_backward_rows(row: Row) -> list[Row]:
    return _with_residual(backward_rows, _complete(row, "x", ("bias",)), "x")


@_also_takes()
def relu_backward_rows(row: Row) -> list[Row]:
    return backward_rows(_complete(_like(row, "x", "out") | row, "x", ("bias",)))


@_also_takes()
def backward_rows(row: Row) -> list[Row]:
    shared = _like(row, "x", "grad_out")
    rows = []
    for each in _both_modes({**shared, **row}):
        given = [name for name in ("rstd", "variance") if each.get(f"{name}_shape") is not None]
        spread = given[0] if given else "rstd" if each["training"] else "variance"  # as autograd calls it
        rows.append(
            _complete({"rstd_shape": None, **each} if spread == "variance" else each, "x", ("weight", "mean", spread))
        )
    return rows
