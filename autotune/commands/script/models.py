"""Finds the models of an unedited script as it calls them, and patches them.

A module's call begins by reading `_compiled_call_impl`, which is None on the class. A descriptor in its place sees
the first call, early enough for a new `forward` to serve it. The module then gets a None of its own, and from there on
is exactly a module that the script had patched. A global hook would come too late, and turns fusion off; a wrapper of
`__call__` would stay in every traceback and compiled frame.
"""

from __future__ import annotations

import copyreg
import gc
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_module_registration_hook

from ...core import torch_private
from ...core.errors import warn_once
from ...patching.listeners import before_patching

Kind = TypeVar("Kind")
_TRIGGER = "_compiled_call_impl"

_lock = threading.RLock()
_seen: WeakSet[Module] = WeakSet()
_models: WeakSet[Module] = WeakSet()  # those that were called by the script, and not as a part of another
_lazy: WeakSet[Module] = WeakSet()  # to be patched again, once a call has given their layers shapes
_changed: WeakSet[Module] = WeakSet()  # those whose class we have changed
_listeners: list[Callable[[Module], None]] = []
_patches = _is_patching = _has_stood_down = _has_dynamo = False


class _FirstCall:
    def __get__(self, module: Module | None, owner: type | None = None) -> None:
        _on_read(module, sys._getframe(1).f_code)


def _read(module: Module | None, reader: Any) -> None:
    if module is None or reader is not Module._wrapped_call_impl.__code__ or not _is_plain(module):
        return
    if module not in _models or module in _lazy:
        _meet(module, is_called=True)
    for listener in _listeners if module in _models else ():
        listener(module)


_on_read = _read


def _watch() -> None:
    if torch_private.knows_module_calls:
        setattr(Module, _TRIGGER, _FirstCall())
        Module.__annotations__.pop(_TRIGGER, None)  # TorchScript would read it for a module's None, and fail
    else:
        warn_once("this version of PyTorch calls its modules in another way, so the script's models cannot be found")


def patch_models() -> None:
    """From now on, each model is patched and fused at its first call."""
    global _patches
    _patches = True
    before_patching.append(_stand_down)
    register_module_module_registration_hook(_on_new_child)
    _watch()


def _on_new_child(parent: Module, name: str, child: Module | None) -> None:
    """A fused forward runs its children's without calling them, so one that is added later is patched at once."""
    if torch.compiler.is_dynamo_compiling() or not (_patches and child is not None and _is_plain(parent)):
        return
    if parent in _seen and _is_plain(child) and not _is_watched():
        uncompiled(_meet)(child, is_called=False)


def _stand_down() -> None:
    """A script that calls `patch` has chosen its models and layers, so what we have done by then is undone."""
    global _patches, _has_stood_down
    from ...patching.patch import unpatch

    with _lock:
        if _patches and not _is_patching:
            _patches, _has_stood_down = False, True
            while _changed:
                unpatch(_changed.pop())


def patched_by() -> str | None:
    return "script" if _has_stood_down else "command" if _changed else None


def on_model_call(listener: Callable[[Module], None]) -> None:
    """It hears of every call of a model, unless the caller is compiled."""
    _listeners.append(listener)
    _watch()


def watch_compiles() -> None:
    """Compiled code calls no module, so all that exist are patched before any is traced."""
    global _has_dynamo, _on_read
    _has_dynamo, _on_read = True, torch.compiler.disable(_read)
    torch_private.before_each_compile(_meet_all, skipped=_FirstCall.__get__)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For code of ours that may run in the middle of a compiled function. It does not import Dynamo."""
    return torch.compiler.disable(function) if _has_dynamo else function


def instances_of(kind: type[Kind]) -> list[Kind]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]  # `isinstance` would wake lazy proxies


def _meet_all() -> None:
    if _patches and not torch_private.is_exporting():
        members = {each: _members(each) for each in instances_of(Module) if _is_plain(each)}
        parts = {part for own in members.values() for part in own[1:]}
        for module, own in members.items():
            if module not in parts and not _seen.issuperset(own):
                _meet(module, is_called=False)


def _is_plain(module: Module) -> bool:
    """One that is half made, or is a dataclass with no hash, may still be called."""
    return "_modules" in vars(module) and isinstance(module, Hashable)


def _members(module: Module) -> list[Module]:
    """Itself first. If a part is not plain, the others are met one by one."""
    try:
        return list(Module.modules(module))
    except (TypeError, AttributeError):
        return [module]


def _meet(module: Module, is_called: bool) -> None:
    members = _members(module)
    # A loss or a slice of layers may be made anew for each call, and must cost little.
    is_new = module in _lazy or any(each not in _seen and _has_weights(each) for each in members)
    if is_new and is_called and _is_watched():
        return
    with _lock:
        is_new = is_new and (module in _lazy or not _seen.issuperset(members))  # another thread may have been first
        is_lazy = module not in _lazy and any(isinstance(each, LazyModuleMixin) for each in members)
        _lazy.discard(module)
        # Each worker of a DataLoader would build its transforms' kernels, in every epoch.
        if is_new and _patches and torch.utils.data.get_worker_info() is None:
            _patch(module, members)
        _seen.update(members)
        if is_new and is_called:
            _models.add(module)
            _lazy.update([module] * is_lazy)
        stays_watched = module in _lazy or (module in _models and bool(_listeners))
        for each in members[stays_watched:]:
            vars(each).setdefault(_TRIGGER, None)


def _has_weights(module: Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # which runs no Python
        return False
    return any(each is not None for each in (*module._parameters.values(), *module._buffers.values()))


def _is_watched() -> bool:
    """A tracer must find the model as it left it."""
    from ...runtime import watching

    return watching.is_traced() or watching.has_watcher()


def _patch(model: Module, members: Iterable[Module]) -> None:
    global _is_patching
    from ...patching.patch import patch

    before, _is_patching = {each: type(each) for each in members}, True
    try:
        patch(model, fuse=True, verbose=False)
    except Exception as error:  # the script did not ask for this, and must not fail by it
        warn_once(f"{type(model).__name__} could not be patched: {type(error).__name__}: {error}")
    finally:
        _is_patching = False
    for module, original in before.items():
        if type(module) is not original:
            _changed.add(module)
            copyreg.pickle(type(module), _reduce)


def _reduce(module: Module) -> Any:
    """What the script saves must load without us. A copy is patched when it is called."""
    from ...patching.classes import class_before

    usual, original = module.__reduce_ex__(2), class_before(module)
    if _has_stood_down or original is type(module):
        return usual
    return vars(copyreg)["_reconstructor"], (original, object, None), *usual[2:]
