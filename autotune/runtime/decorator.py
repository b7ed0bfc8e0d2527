"""`@autotune.op`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar

import torch

from ..core.errors import DefinitionError
from ..core.workload import TensorSpec
from ..definition import registry
from ..definition.op import Op
from ..definition.template import Template, as_names
from .entry import make_entry, renew_entry

P = ParamSpec("P")
R = TypeVar("R")


def op(
    *templates: Template,
    name: str | None = None,
    aliases: Sequence[str] = (),
    scalars: Sequence[str] = (),
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    mutates: Sequence[str] | Mapping[str, str | None] = (),
    modes: Sequence[str] = (),
    outputs: Sequence[str] | Mapping[str, Callable[..., TensorSpec | None]] | None = None,
    hidden: Sequence[str] = (),
    zeros_if_empty: bool = False,
    autocast: str = "reference",
    validate: Callable[..., None] | None = None,
    canonical: Callable[..., Mapping[str, Any]] | None = None,
    tolerance: Any = None,
    reference_dtype: torch.dtype | None = None,
    inputs: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    baseline: Callable[..., Any] | None = None,
    baseline_inputs: Callable[..., Mapping[str, Any]] | None = None,
    torch_if_untuned: bool | Callable[..., bool] = False,
    backward: Callable[..., Mapping[str, torch.Tensor | None]] | None = None,
    cost: Callable[..., tuple[float, ...]] | None = None,
    rows: Callable[[dict[str, Any]], Sequence[dict[str, Any]]] | None = None,
    route: Callable[..., tuple[Callable[..., Any], dict[str, Any]] | None] | None = None,
    variant: str | None = None,
) -> Callable[[Callable[P, R]], Callable[P, Any]]:
    """Make an op of a PyTorch function, which becomes its signature and its reference.

    Callbacks get the arguments that they name, with tensors as `TensorSpec` unless said otherwise.

    Args:
        templates: One or more strategies.
        name: Its name in manifests and in the cache; by default the function's.
        aliases: Other names for it in manifests.
        scalars: Arguments that the kernel takes at run time. They are no part of any key.
        dynamic: Dimensions that are no part of any key, as `{"x": {0: "rows"}}`.
        mutates: Tensors that are updated in place. A mapping gives for each the flag under which that happens.
        modes: PyTorch's switches that belong to the workload: `tf32`, `conv_tf32`, `deterministic`,
            `cudnn_deterministic`.
        outputs: Their names, or a callback for each that gives its `TensorSpec` (or None). Without callbacks, the
            reference is run on meta tensors. By default they are `out`, or `out0`, `out1` and so on.
        hidden: Outputs that the reference returns for `backward`, and that callers do not get.
        zeros_if_empty: If an input is empty, return zeros and run nothing.
        autocast: What `torch.autocast` does to its floating-point tensors: as it does in the `reference`, `keep` them,
            or cast them to the `lower` precision or to `float32`.
        validate: Raises for arguments that the op rejects.
            It is called again for each new value of a scalar that it names.
        canonical: Gives static arguments and modes in one spelling, so that equal calls share a workload.
        tolerance: `(rtol, atol)` or one number for both; a mapping of these by output; or a callback.
        reference_dtype: Check against the reference run on floats of this dtype.
        inputs: A generator, or several by name. It gets random tensors, and returns a mapping of the arguments that it
            replaces. The first makes the data that is timed, and the others make hard cases.
        baseline: A faster PyTorch function to race against and to fall back on. It omits hidden outputs.
        baseline_inputs: For an argument that PyTorch would keep in another form. It gets the real arguments, and
            returns those that it replaces. `autotune bench` runs it before it times the baseline.
        torch_if_untuned: That an untuned config is likely to lose to PyTorch, or a callback that tells. With
            `allow_torch`, the `nearest` policy then leaves a miss to PyTorch.
        backward: Maps `grad_<output>`, arguments, outputs (all real) and `needs` to gradients by argument name.
            What it names is saved; `shapes` and `strides` give each tensor argument's, or None, and save nothing.
        cost: Gives `(bytes, flops)`; by default each tensor moves once. A third number is the bytes that the plain
            algorithm moves, where that reads a tensor twice.
        rows: Rewrites a manifest row into one or more rows, to supply defaults or other spellings.
        route: Sees each call's real arguments first. It returns None, or the function that is to serve the call and
            its arguments by name. Its parameters that the reference lacks need defaults, and join the op's signature.
        variant: Tells apart ops of one name that compute different things. It is part of every key.
    """
    if len(templates) == 1 and callable(templates[0]):
        raise DefinitionError("@autotune.op needs a template: @autotune.op(autotune.Template(kernel, space={...}))")

    def decorate(reference: Callable[P, R]) -> Callable[P, Any]:
        op_name = name or reference.__name__
        if not (op_name.isidentifier() and op_name.isascii()) or op_name in ("imports", "tuning"):
            raise DefinitionError(f"an op cannot be called {op_name!r}; give it an ASCII identifier with name=")
        definition = Op(
            reference,
            templates,
            op_name,
            _top_level_caller(),
            aliases=as_names(aliases),
            scalars=as_names(scalars),
            dynamic=dynamic or {},
            mutates=mutates if isinstance(mutates, Mapping) else dict.fromkeys(as_names(mutates)),
            modes=as_names(modes),
            outputs=as_names(outputs) if isinstance(outputs, str) else outputs,
            hidden=as_names(hidden),
            zeros_if_empty=zeros_if_empty,
            autocast=autocast,
            validate=validate,
            canonical=canonical,
            tolerance=tolerance,
            reference_dtype=reference_dtype,
            inputs={"typical": inputs} if callable(inputs) else inputs or {},
            baseline=baseline,
            baseline_inputs=baseline_inputs,
            torch_if_untuned=torch_if_untuned,
            backward=backward,
            cost=cost,
            rows=rows,
            route=route,
            variant=variant,
        )
        registry.register(definition)
        definition.function = make_entry(definition)
        definition.on_new_outputs = partial(renew_entry, definition)
        return definition.function

    return decorate


def _top_level_caller() -> tuple[str, int]:
    """The module being run, which is not the reference's own when a factory makes the op."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), frame.f_lineno
