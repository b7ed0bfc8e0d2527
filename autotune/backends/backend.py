"""What a back end provides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from ..core.device import Device
    from .lowering import Lowered
    from .program import Descriptor


class Backend(Protocol):
    FLAGS: tuple[str, ...]
    PASS_CONFIGS: dict[str, Any]
    TAKES_POINTERS: bool  # if not, a loaded function takes tensors

    def require_compiler(self) -> str:
        """The compiler's path. Raises `CompilerMissingError` unless kernels can be built here."""

    def context(self, device: Device) -> Any:
        """TileLang's back-end context."""

    def compile(self, kernels: Sequence[Lowered], library: Path) -> tuple[list[str], list[str]]:
        """Build kernels that share their options into one library. Gives the source of each, and the files read."""

    def load(self, library: Path, descriptor: Descriptor) -> Callable[..., Any]: ...

    def address_of(self, function: Any) -> int | None:
        """What the native path calls for a function that `load` gave; None for any other."""
