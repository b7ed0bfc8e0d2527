"""Calls that PyTorch serves: the tensors that no kernel can read, and how the reference stands in for a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from ..core import torch_private
from ..core.workload import TensorSpec, Workload
from ..definition.op import Op, as_results
from .codegen import Call, IfElse, Source, Statement, unrolled
from .launch import Launch


def torch_launches(op: Op, workload: Workload) -> tuple[Launch, Launch]:
    """One that gives all outputs as a kernel would, and one that gives the public ones with PyTorch's own gradient."""
    mutated = op.mutated(workload)

    def run(function: Callable[[dict[str, Any]], Any], *arguments: Any) -> tuple[torch.Tensor | None, ...]:
        values = dict(zip(op.names, arguments, strict=True))
        originals = [values[name] for name in mutated]
        values.update({name: _unversioned(values[name]) for name in mutated})
        results = as_results(function(values))
        torch.autograd.graph.increment_version(originals)
        return results

    def all_outputs(*arguments: Any) -> tuple[torch.Tensor | None, ...]:
        """For a compiled graph, which relies on the declared dtypes and strides."""
        results = run((lambda values: op.reference(**values)) if op.hidden else op.run_torch, *arguments)
        return tuple(map(partial(_conform, arguments), results, op.output_specs(workload).values()))

    gives_one = len(op.public_names if op.baseline else op.output_names) == 1
    return all_outputs, _direct_call(op, tuple(mutated)) if gives_one else partial(run, op.run_torch)


def _unversioned(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch may save a tensor that it updates; a kernel's later update must not spoil that graph."""
    if type(tensor) is torch.Tensor and torch_private.dual._current_level < 0:  # as `obstacle_in`, but quicker
        is_wrapped = torch_private.is_func_wrapped(tensor) or torch_private.is_batched_gradient(tensor)
        return tensor if is_wrapped or tensor.requires_grad else tensor.data
    return tensor if tensor.requires_grad or obstacle_in(tensor) else tensor.data


@cache
def _direct_call(op: Op, mutated: tuple[str, ...]) -> Launch:
    """Unrolled, so that a call which PyTorch serves costs little more than PyTorch's own."""
    arguments = {name: Call(_unversioned, [Source(name)]) if name in mutated else Source(name) for name in op.names}
    calls: list[Statement] = [("_out", Call(op.baseline or op.reference, keywords=arguments))]
    calls += [(None, Call(torch_private.increment_version, [tuple(map(Source, mutated))]))] if mutated else []
    launch = unrolled("call_torch", op.name, op.names, calls, Call(as_results, [Source("_out")]))
    only = IfElse([Call(isinstance, [Source("_out"), torch.Tensor])], Source("_out"), Source("_out and _out[0]"))
    vars(launch)["unwrapped"] = unrolled("call_torch", op.name, op.names, calls, only)  # saves two frames
    return launch


def obstacle_in(tensor: torch.Tensor) -> str | None:
    """What keeps a kernel from reading this tensor, or from giving the derivative that is asked for."""
    if tensor.layout != torch.strided:
        return "sparse tensors"
    if _intercepts_ops(type(tensor)):
        return f"{type(tensor).__name__}, which has its own meaning for ops"
    if tensor.is_neg():
        return "lazily negated views; call resolve_neg() on it"
    if torch_private.is_batched_gradient(tensor):
        return "batched gradients, as from is_grads_batched or vectorize"
    if torch_private.is_func_wrapped(tensor):
        return "the transforms of torch.func"
    if tensor.numel() and not tensor.is_meta and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
        return "tensors that have no memory, such as the gradient of torch.sgn"
    return "forward-mode derivatives" if torch_private.dual._current_level >= 0 else None


def _intercepts_ops(kind: Any) -> bool:
    """As sharded and quantized tensors do. A parameter has PyTorch's two hooks turned off."""
    plain = torch.nn.Parameter
    hooks = ("__torch_function__", "__torch_dispatch__")
    return kind is not torch.Tensor and any(getattr(kind, hook) != getattr(plain, hook) for hook in hooks)


def _conform(arguments: Sequence[Any], result: torch.Tensor | None, spec: TensorSpec | None) -> torch.Tensor | None:
    """Like a kernel's output: no view, which autograd would not let a caller overwrite, and no part of an argument."""
    if result is None or spec is None:
        return None
    tensors = (argument for argument in arguments if isinstance(argument, torch.Tensor))
    is_alias = partial(torch_private.is_alias_of, result)
    if TensorSpec.of(result) != spec or any(map(is_alias, tensors)):
        return spec.empty(result.device).copy_(result)
    return result.detach() if torch_private.may_be_view(result) else result
