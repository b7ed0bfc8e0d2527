"""A fused function that begins with `F.linear`. The rest of it becomes the epilogue of the product's kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from torch import Tensor
from torch.nn import functional

import autotune
from autotune import DefinitionError, UnsupportedError

from ..matmul import backward, cpu, cuda
from ..matmul.definition import has_no_depth, mm
from ..matmul.epilogues import Factor, FusedProduct, op_options
from ..pieces.derivatives import records_gradient
from ..pointwise import routes
from ..pointwise.formula.steps import in_order
from ..pointwise.formula.values import Value
from .pointwise import Backward, Fused, signed
from .tracing import Trace, trace

_PRODUCTS = ("product0", "product1")  # the names of the results of `F.linear`
_RESERVED = (*_PRODUCTS, "saves", "tf32", "partials", "fused", "dtypes")


class FusedLinear(Fused):
    """One kernel gives the result. A call that records a gradient is routed to one that `saves` the products too."""

    def _declare_ops(self) -> Callable[..., Any]:
        input, factors = _layers_of(self.traced, self.name)
        own = {input, *(name for each in factors for name in (each.weight, each.bias) if name)}
        products = [Parameter(each.product, Parameter.POSITIONAL_OR_KEYWORD, annotation="Tensor") for each in factors]
        others = [each for each in self.parameters if each.name not in own]
        epilogue = signed(_after(self.function, input, factors), self.name, self.module, [*products, *others])
        traced = trace(epilogue, self.name)
        fused = self.fused = FusedProduct(input, factors, traced.formula)
        self.backward = Backward(epilogue, self.name, traced)

        names = [each.product for each in factors]
        weights = [each.weight for each in factors]
        asked = ("grad_out", "needs", "shapes", "strides", "dtypes", input, *weights, *self.backward.used)
        callback = signed(lambda **named: self._gradients(**named), "backward", __name__, _keywords(asked))
        vars(callback)["only_for"] = {input: weights, **dict.fromkeys(weights, (input,))}  # as in PyTorch
        parameters = [*self.parameters, Parameter("saves", Parameter.KEYWORD_ONLY, default=False, annotation="bool")]
        reference = signed(_reference(self.function, fused), self.name, self.module, parameters)
        reference.__doc__ = self.function.__doc__
        function = self.function
        return autotune.op(
            *cuda.fused_templates(lambda workload: fused),
            *cpu.fused_templates(lambda workload: fused),
            **op_options(lambda workload: fused, *names),
            hidden=names,
            scalars=[each.name for each in others if each.name not in self.tensors],
            uncast=[each.name for each in others if each.name in self.tensors],
            baseline=lambda saves, **named: function(**named),
            backward=callback,
            route=signed(lambda **named: self._route_product(**named), "route", __name__, parameters),
            variant=self.traced.variant,
        )(reference)

    def _gradients(
        self, /, grad_out: Tensor, needs: set[str], shapes: Any, strides: Any, dtypes: Any, **saved: Any
    ) -> dict[str, Tensor | None]:
        fused = self.fused
        factors = [each for each in fused.factors if needs & {fused.input, each.weight, each.bias}]
        wanted = needs | {each.product for each in factors}
        found = self.backward(grad_out, wanted, **{name: saved[name] for name in self.backward.used})
        dtype = dtypes[fused.input]  # a float32 operand widens the result, and its gradient
        seeds = [(each, seed.to(dtype)) for each in factors if (seed := found[each.product]) is not None]
        found |= backward.of_factors(mm, fused.input, seeds, saved, shapes, strides, needs)
        return dict.fromkeys(self.tensors) | found

    def _route_product(self, /, saves: bool, **arguments: Any) -> routes.Route:
        if route := self._route(arguments):
            return route
        input, weights = self.fused.input, [each.weight for each in self.fused.factors]
        if has_no_depth(arguments[input], arguments[weights[0]], -1):
            return self.op, arguments | {name: functional.pad(arguments[name], (0, 1)) for name in (input, *weights)}
        return (self.op, arguments | {"saves": True}) if not saves and records_gradient(*arguments.values()) else None


def _keywords(names: Sequence[str]) -> list[Parameter]:
    return [Parameter(name, Parameter.KEYWORD_ONLY) for name in names]


def _layers_of(traced: Trace, title: str) -> tuple[str, tuple[Factor, ...]]:
    """The name of the input, and each distinct call of `F.linear`."""
    for name in traced.signature.parameters.keys() & _RESERVED:
        raise DefinitionError(f"{title}: a fused function that calls linear cannot have an argument {name!r}")
    calls: dict[tuple[Any, ...], None] = {}  # by the names of the input, the weight and the bias
    elsewhere: set[str] = set()
    for value in in_order([traced.result]):
        names = [each.operands[0] for each in value.operands if isinstance(each, Value) and each.op == "tensor"]
        if value.op != "linear":
            elsewhere.update(names)
        elif len(names) < len(value.operands):
            raise UnsupportedError(f"{title}: linear must come first, and take the function's own tensors")
        else:
            calls[(*names, None)[:3]] = None
    inputs, parameters = {call[0] for call in calls}, [name for call in calls for name in call[1:] if name]
    if len(calls) > len(_PRODUCTS) or len(inputs) > 1:
        raise UnsupportedError(f"{title}: only one call of linear can be fused, or two that have the same input")
    for name in (*inputs, *parameters):
        if [*inputs, *parameters, *elsewhere].count(name) > 1:
            raise UnsupportedError(f"{title}: {name} is an operand of linear and is used again; pass it twice")
    return inputs.pop(), tuple(
        Factor(weight, bias, product) for (_, weight, bias), product in zip(calls, _PRODUCTS, strict=False)
    )


class _Operand(Value):
    """Stands for an operand of `F.linear`, whose result is known."""

    def __init__(self, product: object = None) -> None:
        self.product = product

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return (args[1] if len(args) > 1 else (kwargs or {})["weight"]).product


def _after(function: Callable[..., Tensor], input: str, factors: Sequence[Factor]) -> Callable[..., Tensor]:
    """The function of its products and its other arguments."""

    def epilogue(**named: Any) -> Tensor:
        operands = {name: _Operand() for name in (input, *(each.bias for each in factors)) if name}
        operands |= {each.weight: _Operand(named.pop(each.product)) for each in factors}
        return function(**named, **operands)

    return epilogue


def _reference(function: Callable[..., Tensor], fused: FusedProduct) -> Callable[..., Any]:
    input, factors = fused.input, fused.factors

    def reference(*, saves: bool, **named: Any) -> tuple[Tensor | None, ...]:
        out = function(**named)
        operands = ((named[input], named[each.weight], named[each.bias] if each.bias else None) for each in factors)
        return out, *(functional.linear(*each).to(out.dtype) if saves else None for each in operands)

    return reference
