"""What the three ops reject, the one spelling of what they accept, and what a manifest row may leave out."""

from __future__ import annotations

from typing import Any

from autotune import ArgumentError, Workload

from .geometry import Padding, Size, as_numbers, borders, out_size, pair, suggests_channels_last
from .problem import can_use_tf32, sizes_of

Row = dict[str, Any]
_TILEOPS_KEYS = ("C_out", "kH", "kW")


def check(workload: Workload, stride: Size, padding: Padding, dilation: Size, groups: int) -> None:
    def require(holds: bool, cause: str) -> None:
        if not holds:
            raise ArgumentError(f"{workload.op}: {cause}")

    tensors, (input, weight) = workload.present, sizes_of(workload)
    dtypes = ", ".join(f"{name} is {spec.dtype}" for name, spec in tensors.items())
    require(len({spec.dtype for spec in tensors.values()}) == 1, f"the tensors must have one dtype, but {dtypes}")
    require(_are_numbers(input, 0, 4), f"the input must be (N, C, H, W), not {_shown(input)}")
    require(_are_numbers(weight, 1, 4), f"the weight must have 4 dimensions, none empty, not {_shown(weight)}")
    require(input[0] == 0 or 0 not in input, f"only the batch may be empty, but the input is {list(input)}")
    require(groups > 0 and weight[0] % groups == 0, f"groups={groups} must divide the {weight[0]} output channels")
    require(
        input[1] == weight[1] * groups,
        f"with groups={groups}, the weight {list(weight)} needs {weight[1] * groups} input channels, not {input[1]}",
    )
    for name, value in (("stride", stride), ("dilation", dilation)):
        require(_are_numbers(value, 1, 1, 2), f"{name} must be one or two positive integers, not {_shown(value)}")
    is_same = padding in ("same", borders("same", weight, dilation))
    require(
        is_same or padding == "valid" or _are_numbers(padding, 0, 1, 2),
        f"padding must be 'same', 'valid', or one or two integers, none negative; not {_shown(padding)}",
    )
    require(not is_same or pair(stride) == (1, 1), f"padding='same' needs a stride of 1, not {_shown(stride)}")
    out = (input[0], weight[0], *out_size(input, weight, stride, padding, dilation))
    require(
        min(out[2:]) > 0, f"the kernel {list(weight[2:])}, once dilated, is larger than the padded {list(input[2:])}"
    )
    for name, shape in (("bias", weight[:1]), ("grad_out", out)):
        if spec := tensors.get(name):
            require(spec.shape == shape, f"{name} must have the shape {list(shape)}, not {list(spec.shape)}")


def _are_numbers(value: object, least: int, *counts: int) -> bool:
    values = value if isinstance(value, tuple) else (value,)
    return len(values) in counts and all(
        not isinstance(each, float | str | tuple | None) and each >= least for each in values
    )


def _shown(value: object) -> str:
    return repr(list(value) if isinstance(value, tuple) else value)


def canonical(workload: Workload, stride: Size, padding: Padding, dilation: Size, channels_last: bool | None) -> Row:
    """A switch that cannot matter is left at PyTorch's default, under which the baseline is then timed."""
    statics = workload.statics
    if channels_last is None:
        images = [spec for spec in workload.present.values() if spec.ndim == 4]
        channels_last = any(
            suggests_channels_last(spec.shape, spec.given_strides or spec.element_strides) for spec in images
        )
    spelled = {
        "stride": pair(stride),
        "padding": as_numbers(padding, sizes_of(workload)[1], dilation),
        "dilation": pair(dilation),
        "channels_last": channels_last,
        "conv_tf32": statics["conv_tf32"] or not can_use_tf32(workload),
    }
    if statics.get("cudnn_deterministic"):
        spelled |= {"deterministic": True, "cudnn_deterministic": False}
    return spelled


def gradient_rows(row: Row) -> list[Row]:
    return [{"conv_tf32": True, **row}]


def forward_rows(row: Row) -> list[Row]:
    """TileOPs gives the weight's shape as `C_out`, `kH` and `kW`."""
    row = dict(row)
    input: tuple[int, ...] = row.get("input_shape") or ()
    if len(input) == 3:
        row["input_shape"] = input = (1, *input)
        if strides := row.get("input_strides"):
            row["input_strides"] = (input[1] * strides[0], *strides)
    if sizes := [row.pop(key) for key in _TILEOPS_KEYS if key in row]:
        if not (_are_numbers(tuple(sizes), 1, 3) and len(input) == 4) or "weight_shape" in row:
            raise ArgumentError("give input_shape, and either weight_shape or positive numbers for C_out, kH and kW")
        row["weight_shape"] = (sizes[0], max(input[1] // max(row.get("groups", 1), 1), 1), *sizes[1:])
    return gradient_rows(row)


vars(gradient_rows)["other_keys"] = ()
vars(forward_rows)["other_keys"] = _TILEOPS_KEYS
