"""PyTorch's layers, on the built-in ops."""

from typing import TYPE_CHECKING, Any

from .definition.families import import_layers

globals().update(import_layers())
__all__ = sorted(import_layers())

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
