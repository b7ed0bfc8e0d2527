"""Records the operator calls of a pure backward pass while it runs, so that the extension can repeat them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import torch_private
from ...definition.families import BUILT_IN
from .. import library
from . import extension

Gradients = list[Tensor | None]

# After these, the next call may depend on values.
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def record(backward: Callable[[Sequence[Any]], Gradients], values: Sequence[Any]) -> tuple[Gradients, Any]:
    """The gradients, and a replay, which says whether it is possible; or None, if another thread is in a mode."""
    # Two of them may be one tensor in this call, and not in the next.
    values = [each.detach() if isinstance(each, Tensor) else each for each in values]
    if not library.listening.acquire(blocking=False):
        return backward(values), None
    try:
        with _Recorder(values) as recorder:
            gradients = backward(values)
    finally:
        library.listening.release()
    positions = [-1 if each is None else recorder.position_of(each) for each in gradients]
    return gradients, extension.module.Replay(recorder.is_whole, recorder.calls, positions, recorder.torch_calls)


class _Recorder(library.OperatorMode):
    def __init__(self, values: Sequence[Any]) -> None:
        super().__init__()
        self.values = list(values)  # kept alive, so that their ids stay theirs
        self.positions = {id(each): position for position, each in enumerate(values)}
        self.calls: list[Any] = []
        self.torch_calls = 0
        self.is_whole = True

    def position_of(self, tensor: Tensor) -> int:
        """A tensor from anywhere else could be another one next time."""
        self.is_whole &= id(tensor) in self.positions and tensor.layout == torch.strided
        return self.positions.get(id(tensor), -1)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, library.op_behind(func)
        # Another op's reference may read its tensors' values in ways that no mode sees, so its operator stays.
        plan = op and op.origin == BUILT_IN and op.function.native.find_plan(*args)  # type: ignore[attr-defined]
        if plan and plan.source == "torch":  # PyTorch's own calls are quicker to repeat than the way to them
            self.torch_calls += 1
            extension.module.count(extension.SOURCES.index("torch"))
            with self, torch_private.as_in_eager():  # which breaks composite ops into those that have tags
                return library.as_returned(plan.launch(*args), args)
        returned = func(*args, **kwargs)
        self._note(func, args, kwargs, returned)
        return returned

    def _note(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], returned: Any) -> None:
        schema = func._schema
        names = [each.name for each in schema.arguments]
        given = {**dict(enumerate(args)), **{names.index(name): value for name, value in kwargs.items()}}
        results = [returned] if len(schema.returns) == 1 else list(returned or ())
        lists = (each for each in (*given.values(), *results) if isinstance(each, list | tuple))
        has_tensor_list = any(isinstance(item, Tensor) for each in lists for item in each)
        has_fixed_offset = "as_strided" in schema.name
        tensors = [(place, self.position_of(each)) for place, each in given.items() if isinstance(each, Tensor)]
        self.is_whole &= not (has_tensor_list or has_fixed_offset or _READS_VALUES.intersection(func.tags))
        if self.is_whole:
            self.calls.append(extension.module.OperatorCall(schema.name, schema.overload_name, args, kwargs, tensors))
            self.positions |= {id(each): len(self.values) + index for index, each in enumerate(results)}
            self.values += results
