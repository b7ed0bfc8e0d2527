"""`rotary_embedding`, and the op that gives its gradient. Each is the other's backward pass.

cuda/, cpu/    their kernels; `problem.py` says what those know of a call
loss.py        a language model's last product and its loss, in chunks
gated.py       a gated MLP's last product, which does not keep its input
layers.py      what `patch` finds in a model; `spellings.py` has the ways in which models write it
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import autotune

from . import cpu, cuda, problem

Row = dict[str, Any]
_TILEOPS_KEYS = ("x_shape", "x_dtype", "layout", "base", "batch", "seq_len", "num_heads", "head_dim")


def _turned(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair `(a, b)` becomes `(-b, a)`."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def _backward_of(is_forward: bool) -> Callable[..., dict[str, Tensor]]:
    def backward(
        grad_out: Tensor, input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, needs: set[str]
    ) -> dict[str, Tensor]:
        found = {}
        if "input" in needs:
            other = rotary_embedding_backward if is_forward else rotary_embedding
            # The keys' gradient may be stored by columns. A kernel that copied it would serve only this length.
            by_rows = grad_out.contiguous() if grad_out.stride(-1) > 1 else grad_out
            found["input"] = other(by_rows, cos, sin, interleaved)
        if "cos" in needs:
            found["cos"] = (grad_out * input).sum_to_size(cos.shape)
        if "sin" in needs:
            kept, turned = (grad_out, input) if is_forward else (input, grad_out)
            found["sin"] = (kept * _turned(turned, interleaved)).sum_to_size(sin.shape)
        return found

    vars(backward)["only_for"] = {"input": ["cos", "sin"]}  # the angles are seldom learned
    return backward


def _rows(row: Row) -> list[Row]:
    """`sin` is like `cos`. TileOPs' rows give only `x`, as (positions, size) or (batch, positions, heads, size)."""
    own = {key: value for key, value in row.items() if key not in _TILEOPS_KEYS}
    named = [row[key] for key in ("batch", "seq_len", "num_heads", "head_dim") if key in row]
    if shape := row.get("x_shape") or named:
        if len(shape) not in (2, 4):
            raise autotune.ArgumentError("give seq_len and head_dim, alone or with both batch and num_heads")
        own |= {"input_shape": shape, "cos_shape": shape if len(shape) == 2 else (shape[1], 1, shape[3])}
    like_cos = {key.replace("cos", "sin", 1): value for key, value in own.items() if key.startswith("cos_")}
    return [own if "sin_shape" in own else like_cos | own]


vars(_rows).update(other_keys=_TILEOPS_KEYS, by_alias={"RopeNonNeoxFwdOp": {"interleaved": True}})

_rotary_op = partial(
    autotune.op,
    *cuda.TEMPLATES,
    *cpu.TEMPLATES,
    outputs={"out": problem.output},
    zeros_if_empty=True,
    autocast="keep",
    validate=problem.validate,
    varies=problem.varied,
    reference_dtype=torch.float32,
    torch_if_compiled=True,
    pure_backward=True,
    rows=_rows,
)


@_rotary_op(aliases=["RopeNeoxFwdOp", "RopeNonNeoxFwdOp"], backward=_backward_of(is_forward=True))
def rotary_embedding(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates pairs along the last dimension: one element from each half, or neighbours if `interleaved`.

    `cos` and `sin` have a value for each element of that dimension, and broadcast over the others.
    """
    return input * cos + _turned(input, interleaved) * sin


@_rotary_op(backward=_backward_of(is_forward=False))
def rotary_embedding_backward(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The gradient of `rotary_embedding`'s input, where `input` is that of its result."""
    return input * cos - _turned(input * sin, interleaved)
