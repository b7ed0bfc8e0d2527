"""The unary ops and `add`, and the ops that compute their gradients.

A pointwise op has no kernel of its own. It gives a formula, such as `input + other`, and the same few kernels
evaluate any formula on each element. Only `sum_to_shape` has others.

    activations.py              SiLU and GELU, alone and as gates
    formula/                    how a formula is written, differentiated and turned into TileLang
    cuda/, cpu/                 the kernels; `signature.py` declares their parameters
    problem.py, any_shape.py    how a kernel walks over a workload, with the index arithmetic of `layout.py`
    reduction.py                the same for a sum
    varying.py                  the workloads that serve calls whose sizes vary
    arguments.py, routes.py     validation and outputs; `out=`, `inplace=` and numbers in place of tensors
    reference.py                tolerances, inputs for the check, and PyTorch's baselines

A new unary op needs its name in `formula/values.py`, a line in `formula/c_math.py` and one in `formula/derivatives.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import autotune
from autotune import Template, TensorSpec, Workload

from . import arguments, cpu, cuda, reference, routes, varying
from .arguments import is_inexact
from .formula.derivatives import OF_UNARY, UNARY_GRADIENTS, reads
from .formula.promotion import category
from .formula.steps import Formula
from .formula.values import UNARY, Value, call
from .problem import FormulaOf, always

Gradients = dict[str, Tensor]
Shapes = Mapping[str, Sequence[int]]


def templates(formula_of: FormulaOf) -> list[Template]:
    """The strategies of any op that is a formula."""
    return [
        cuda.tiles_template(formula_of),
        cpu.runs_template(formula_of),
        cuda.generic_template(formula_of),
        cpu.generic_template(formula_of),
    ]


def pointwise_op(formula_of: FormulaOf, **options: Any) -> Callable[[Callable[..., Tensor]], Any]:
    """`autotune.op` for a formula with one result, `out`."""
    options.setdefault("tolerance", partial(reference.tolerance_of_result, formula_of))
    return autotune.op(
        *templates(formula_of),
        outputs={"out": partial(arguments.output, formula_of, "out")},
        zeros_if_empty=True,
        pure_backward=True,
        reference_dtype=torch.float32,
        cost=partial(arguments.cost, formula_of),
        varies=partial(varying.varied, formula_of),
        torch_if_compiled=True,
        **options,
    )


# The unary ops


def _gradient_formula(workload: Workload) -> Formula:
    return UNARY_GRADIENTS[workload.statics["function"]]


@autotune.op(
    *templates(_gradient_formula),
    outputs={"grad_input": partial(arguments.output, _gradient_formula, "grad_input")},
    zeros_if_empty=True,
    autocast="keep",
    validate=arguments.validate_unary_backward,
    tolerance=lambda grad_out: reference.tolerance(grad_out.dtype),
    reference_dtype=torch.float32,
    inputs={"typical": reference.typical_saved, "awkward": reference.awkward_saved},
    baseline=reference.torch_unary_backward,
    torch_if_compiled=True,
    cost=partial(arguments.cost, _gradient_formula),
    varies=partial(varying.varied, _gradient_formula),
)
def unary_backward(grad_out: Tensor, saved: Tensor | None, function: str) -> Tensor:
    """The gradient of a unary op's input. `saved` is its input or its result, whichever PyTorch would keep."""
    return reference.unary_gradient(grad_out, saved, function)


def _backward_of(function: str) -> Callable[..., Gradients] | None:
    """Autograd saves the tensors that the callback names, so each names only what the derivative reads."""
    if function not in OF_UNARY:
        return None
    if reads(function) == "x":
        return lambda grad_out, input: {"input": unary_backward(grad_out, input, function)}
    if reads(function) == "y":
        return lambda grad_out, out: {"input": unary_backward(grad_out, out, function)}
    return lambda grad_out: {"input": unary_backward(grad_out, None, function)}


@cache
def _formula_of_function(function: str, decimals: int) -> Formula:
    options = {"decimals": decimals} if decimals else {}
    return Formula.of({"out": call(function, Value("tensor", "input"), **options)})


def _unary_formula(workload: Workload) -> Formula:
    return _formula_of_function(workload.op, workload.statics.get("decimals", 0))


def _unary_op(name: str) -> Callable[..., Tensor]:
    """With the signature of `F.relu` or `F.hardswish`, or else of `torch.NAME`."""
    has_inplace = name in ("relu", "hardswish")
    theirs = getattr(torch.nn.functional if has_inplace else torch, name)

    def plain(input: Tensor) -> Tensor:
        return theirs(input)

    def rounding(input: Tensor, *, decimals: int = 0) -> Tensor:
        return theirs(input, decimals=decimals) if decimals else theirs(input)

    # A route sees each call first. It is given a `Value` when `autotune.fuse` traces a function that calls the op.
    def with_out(input: Tensor | Value, *, out: Tensor | None = None) -> routes.Route:
        if isinstance(input, Value):
            return partial(call, name), {"input": input, "out": out}
        return None if out is None else routes.to_out(op, out, input=input)

    def with_decimals(input: Tensor | Value, *, decimals: int, out: Tensor | None = None) -> routes.Route:
        if isinstance(input, Value):
            return partial(call, name), {"input": input, "decimals": decimals, "out": out}
        return None if out is None else routes.to_out(op, out, input=input, decimals=decimals)

    def with_inplace(input: Tensor | Value, inplace: bool = False) -> routes.Route:
        if isinstance(input, Value):
            return partial(call, name), {"input": input, "inplace": inplace}
        return routes.in_place(op, reads(name) == "x", input) if inplace else None

    function: Callable[..., Tensor] = rounding if name == "round" else plain
    function.__qualname__, function.__doc__ = name, f"`{name}` of each element, as in PyTorch."
    op = pointwise_op(
        _unary_formula,
        name=name,
        aliases=[f"{name.capitalize()}FwdOp"],
        inputs={"typical": reference.typical_input, "awkward": reference.awkward_inputs},
        backward=_backward_of(name),
        route=with_decimals if name == "round" else with_inplace if has_inplace else with_out,
    )(function)
    return op


UNARY_OPS = {name: _unary_op(name) for name in UNARY}


# The ops that take a gradient back to an input that was scaled or broadcast


def _mul_scalar_backward(grad_out: Tensor, other: float) -> Gradients:
    return {"input": mul_scalar(grad_out, other)}


@pointwise_op(
    always(Formula.of({"out": Value("tensor", "input") * Value("scalar", "other", "float32")})),
    scalars=["other"],
    autocast="keep",
    inputs={"typical": lambda: {}, "awkward": reference.awkward_inputs},
    backward=_mul_scalar_backward,
)
def mul_scalar(input: Tensor, other: float = 2.0) -> Tensor:
    """A tensor times a number."""
    return input * float(other)


def _sum_backward(grad_out: Tensor, scale: float, shapes: Shapes) -> Gradients:
    return {"input": (grad_out if scale == 1 else mul_scalar(grad_out, scale)).expand(shapes["input"])}


@autotune.op(
    cuda.SUM_TEMPLATE,
    cpu.SUM_TEMPLATE,
    scalars=["scale"],
    outputs={"out": lambda input, shape: TensorSpec(shape, input.dtype)},
    zeros_if_empty=True,
    autocast="keep",
    validate=arguments.validate_sum,
    same_as=arguments.as_column_sums,
    varies=varying.varied_sum,
    reference_dtype=torch.float64,
    inputs={"typical": lambda: {}, "scaled": lambda: {"scale": -0.5}},
    baseline=reference.torch_sum,
    torch_if_compiled=True,
    backward=_sum_backward,
    cost=lambda input, shape: (input.nbytes + TensorSpec(shape, input.dtype).nbytes, input.numel),
)
def sum_to_shape(input: Tensor, shape: tuple[int, ...], scale: float = 1.0) -> Tensor:
    """`scale` times the sum over the dimensions along which `shape` would be broadcast to the input's."""
    return input.sum_to_size(shape) * scale


def reduced(gradient: Tensor, shape: Sequence[int], scale: float = 1.0) -> Tensor:
    """The gradient of an input of this shape, from that of its broadcast copy."""
    if gradient.shape != shape:
        if gradient.numel() != torch.Size(shape).numel():
            return sum_to_shape(gradient, tuple(shape), float(scale))
        gradient = gradient.view(shape)
    return gradient if scale == 1 else mul_scalar(gradient, float(scale))


# Addition


@pointwise_op(
    always(Formula.of({"out": Value("tensor", "input") + Value("scalar", "other", "float32")})),
    scalars=["other"],
    autocast="keep",
    inputs={"typical": lambda: {}, "awkward": reference.awkward_inputs},
    backward=lambda grad_out: {"input": grad_out},
)
def add_scalar(input: Tensor, other: float = 1.0) -> Tensor:
    """`add` of a number, with a floating-point result."""
    return input + float(other)


_ADD_FORMULAS = {
    dtype: Formula.of(
        {"out": Value("fma", Value("tensor", "input"), Value("tensor", "other"), Value("scalar", "alpha", dtype))}
    )
    for dtype in ("float32", "int64")  # that of `alpha`
}


def _add_formula(workload: Workload) -> Formula:
    has_floats = any(category(spec.dtype) >= 2 for spec in workload.present.values())
    return _ADD_FORMULAS["float32" if has_floats else "int64"]


def _add_backward(grad_out: Tensor, alpha: float, shapes: Shapes, needs: set[str]) -> Gradients:
    scales = {"input": 1.0, "other": alpha}
    return {name: reduced(grad_out, shapes[name], scale) for name, scale in scales.items() if name in needs}


def _add_route(
    input: Tensor | Value | complex, other: Tensor | Value | complex, *, alpha: float, out: Tensor | None = None
) -> routes.Route:
    """The kernel takes two tensors on one device. None lets a call through to it, or to the error that it earns."""
    if isinstance(input, Value) or isinstance(other, Value):
        return partial(call, "add"), {"input": input, "other": other, "alpha": alpha, "out": out}
    if out is not None:
        return routes.to_out(add, out, input=input, other=other, alpha=alpha)
    if isinstance(alpha, float) and not (is_inexact(input) or is_inexact(other)):
        raise autotune.ArgumentError(f"add: alpha must be an integer for integer inputs, not {alpha}")
    if not isinstance(input, Tensor):
        if not isinstance(other, Tensor) or not isinstance(input, int | float | complex):
            return None
        beside = other
    elif isinstance(other, Tensor):
        if input.is_cpu == other.is_cpu or (input if input.is_cpu else other).ndim:
            return None
        beside = other if input.is_cpu else input
    elif isinstance(other, int | float) and (is_inexact(input) or is_inexact(other)):
        return add_scalar, {"input": input, "other": float(other * alpha)}
    elif isinstance(other, int | complex):
        beside = input
    else:
        return None
    input, other = routes.on_device_of(beside, input), routes.on_device_of(beside, other)
    return add, {"input": input, "other": other, "alpha": alpha}


@pointwise_op(
    _add_formula,
    aliases=["AddFwdOp"],
    scalars=["alpha"],
    autocast="keep",
    validate=arguments.validate_add,
    inputs={"typical": lambda: {}, "awkward": reference.awkward_inputs, "scaled": reference.other_alpha},
    backward=_add_backward,
    route=_add_route,
)
def add(input: Tensor, other: Tensor, *, alpha: float = 1) -> Tensor:
    """`input + alpha * other`, with broadcasting and type promotion, as `torch.add`. Either may be a number."""
    return torch.add(input, other, alpha=alpha if is_inexact(input) or is_inexact(other) else int(alpha))


OPS = {**UNARY_OPS, "add": add}
globals().update(UNARY_OPS)  # where pickle looks for them; in this file `abs` and `round` are therefore not Python's
