"""Where PyTorch's tools test `type(module) is Layer`, which no subclass passes, they are shown the original class."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.nn import Module

from .metaclass import original_of


@contextlib.contextmanager
def _original_classes(values: Iterable[Any]) -> Iterator[None]:
    modules = (module for value in values if isinstance(value, Module) for module in value.modules())
    ours = {module: type(module) for module in modules if original_of(type(module)) is not type(module)}
    try:
        for module, kind in ours.items():
            module.__class__ = original_of(kind)
        yield
    finally:
        for module, kind in ours.items():
            module.__class__ = kind


def _for_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _original_classes([*args, *kwargs.values()]):
            return method(owner, *args, **kwargs)

    return call


def _for_matcher(matches: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(matches)
    def call(pattern: Any, node: Any, modules: dict[str, Module]) -> bool:
        with _original_classes(modules.get(getattr(each, "target", "")) for each in (*node.args[:1], node)):
            return matches(pattern, node, modules)

    return call


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, type.__subclasses__(kind)))


@functools.cache
def adapt_pytorch() -> None:
    """Once, when the first layer of ours may come into being. Other modules are treated as before."""
    with contextlib.suppress(ImportError, AttributeError):  # these tools are deprecated or experimental, and may go
        import torch.ao.nn.sparse.quantized
        import torch.ao.quantization

        for kind in _subclasses(Module):
            convert = vars(kind).get("from_float")
            if kind.__module__.startswith("torch.ao.nn.") and isinstance(convert, classmethod):
                kind.from_float = classmethod(_for_method(convert.__func__))  # type: ignore[attr-defined]
        for pair in (torch.ao.nn.intrinsic.LinearLeakyReLU, torch.ao.nn.intrinsic.LinearTanh):
            pair.__init__ = _for_method(pair.__init__)  # type: ignore[method-assign]
    with contextlib.suppress(ImportError, AttributeError):
        from torch.fx.experimental import optimization

        optimization.matches_module_pattern = _for_matcher(optimization.matches_module_pattern)
    with contextlib.suppress(AttributeError):
        # A script may have imported it by name already, so it cannot be wrapped.
        torch.func.stack_module_state.__globals__["type"] = lambda value: original_of(type(value))
