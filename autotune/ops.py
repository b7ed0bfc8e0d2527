"""The built-in ops."""

from typing import TYPE_CHECKING, Any

from .definition.families import import_ops

globals().update(import_ops())
__all__ = sorted(import_ops())

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
