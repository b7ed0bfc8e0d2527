"""Tells the extension what a forward pass keeps, and runs the op's backward pass for it where no replay can."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ...core import torch_private
from ...definition.op import Op
from .. import stand_in
from . import extension
from .replay import record

if TYPE_CHECKING:
    from ..autograd import Passes


@dataclass(slots=True)
class _Context:
    """Stands for autograd's, in the two passes that codegen.py writes."""

    saved_tensors: Sequence[Any] = ()
    held: Sequence[Any] = ()
    needs_input_grad: Sequence[bool] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors


def gradient_of(
    op: Op, passes: Passes, arguments: Sequence[Any], results: Sequence[str | None], positions: Mapping[Any, int]
) -> Any:
    """None if the call records no gradient. What is kept depends only on its key, so one dry run tells."""
    inputs = [index for index, each in enumerate(arguments) if isinstance(each, torch.Tensor) and each.requires_grad]
    if not (inputs and torch.is_grad_enabled()):
        return None
    kept, example = passes.kept, _Context()
    returned = passes.forward(example, lambda *arguments: results, *arguments)
    saved = _present(example.saved_tensors)
    varying = {each.name for each in op.arguments if each.kind != "static"}
    held = [place for place in _present(example.held[: len(kept.held)]) if kept.held[place] in varying]
    versions = {len(kept.held) + index: kept.held.index(name) for index, name in enumerate(kept.versioned)}
    versions = {place: held.index(of) for place, of in versions.items() if of in held}
    # No tensor of this call may stay alive, and its caller may change a list.
    fixed = [None if place in held else _copied(each) for place, each in enumerate(example.held)]
    backward = _Backward(op, passes, inputs, _present(returned), saved, held, list(versions), fixed)
    return extension.module.Gradient(
        inputs,
        [positions[kept.saved[place]] for place in saved],
        [positions[kept.held[place]] for place in held],
        list(versions.values()),
        op.pure_backward,
        extension.module.Held(backward),
    )


def _present(values: Sequence[Any]) -> list[int]:
    return [place for place, each in enumerate(values) if each is not None]


def _copied(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value


@dataclass
class _Backward:
    """The extension passes only the values that are present and vary. Each list here has their places."""

    op: Op
    passes: Passes
    inputs: list[int]
    returned: list[int]
    saved: list[int]
    held: list[int]
    versions: list[int]
    fixed: list[Any]
    meets_stand_ins: bool = False

    @torch_private.never_compiled
    def __call__(self, values: Sequence[Any], versions: list[int], needs: list[bool], records: bool) -> tuple[Any, Any]:
        """The gradients; and with `records`, a replay, or else None to be asked again.

        A replay would keep PyTorch in the place of a kernel that is being built. Recording is slow, so after such a
        pass it waits for one that has met no stand-in.
        """
        run, before = partial(self._run, versions=versions, needs=needs), stand_in.counts["torch_while_building"]
        gradients, replay = record(run, values) if records and not self.meets_stand_ins else (run(values), None)
        self.meets_stand_ins = stand_in.counts["torch_while_building"] != before
        return gradients, None if self.meets_stand_ins else replay

    def _run(self, values: Sequence[Any], versions: list[int], needs: list[bool]) -> list[torch.Tensor | None]:
        kept, given = self.passes.kept, iter([*values, *versions, *needs])

        def filled(items: list[Any], places: Sequence[int]) -> list[Any]:
            for place in places:
                items[place] = next(given)
            return items

        incoming = filled([None] * len(kept.returned), self.returned)
        saved = filled([None] * len(kept.saved), self.saved)
        held = filled(self.fixed.copy(), [*self.held, *self.versions])
        needed = filled([False] * len(self.op.names), self.inputs)
        found = self.passes.backward(_Context(saved, held, [False, *needed]), *incoming)
        return [found[1 + place] for place in self.inputs]
