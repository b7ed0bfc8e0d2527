"""Honours what the author of a `@tilelang.autotune` kernel said about checking it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..core.errors import DefinitionError
from ..definition.op import as_results


@dataclass(frozen=True)
class KernelChecks:
    """TileLang's callbacks take the kernel's inputs and give its outputs, in the order of its parameters."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    ref_prog: Callable[..., Any] | None = None
    manual_check_prog: Callable[..., Any] | None = None
    advice: str = ""  # for a kernel that fails

    def expected(self, values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        if self.ref_prog is None:
            return {}
        arguments = (value.clone() if torch.is_tensor(value := values[name]) else value for name in self.inputs)
        results = as_results(self.ref_prog(*arguments))
        if len(results) != len(self.outputs):
            raise DefinitionError(f"ref_prog gives {len(results)} results, and the kernel has {len(self.outputs)}")
        return {name: result for name, result in zip(self.outputs, results, strict=True) if result is not None}
