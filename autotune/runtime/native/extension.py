"""Loads the extension, once a thread has built it if need be, and holds what all its plans share."""

from __future__ import annotations

import importlib.util
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from ...core.environment import WORKER_TEMP
from ...core.errors import AutotuneError, CompilerMissingError, warn_once
from ...store.files import report_unusable
from .. import settings
from . import compiling

SOURCES = ("exact", "nearest", "default", "torch")
_PATIENCE_SECONDS = 5.0  # a shorter program would only start a compiler to end it again


class User(Protocol):
    def attach(self) -> None: ...
    def forget(self) -> None: ...


module: Any = None
_users: weakref.WeakSet[User] = weakref.WeakSet()
_builds: dict[Path, threading.Thread | None] = {}  # by folder; None where nothing needs or allows a build
_is_wanted = threading.Event()
_loading = threading.RLock()


def add_user(user: User) -> None:
    with _loading:
        _users.add(user)
        if module is not None:
            user.attach()


def start() -> None:
    """Returns at once. Python serves until the extension is loaded, and for good where it cannot be built."""
    active = settings.current()
    if module is not None or not active.allow_native:
        return
    with _loading:
        if (folder := compiling.folder_in(active.cache_dir)) in _builds:
            return
        _builds[folder] = None
        if not _load_from(folder) and WORKER_TEMP not in os.environ:  # a worker may be timing kernels
            _builds[folder] = thread = threading.Thread(target=_build_later, args=[folder], daemon=True)
            thread.start()


def wait() -> None:
    """Returns when the extension is serving, or has turned out not to be able to."""
    start()
    _is_wanted.set()
    for thread in filter(None, list(_builds.values())):
        if module is None:
            thread.join()


@contextmanager
def building_into(cache_dir: Path) -> Iterator[None]:
    """Builds it while the block runs, even if another cache's has been loaded."""
    thread = threading.Thread(target=_build, args=[compiling.folder_in(cache_dir), ()], daemon=True)
    thread.start()
    yield
    thread.join()


def _build_later(folder: Path) -> None:
    _is_wanted.wait(_PATIENCE_SECONDS)
    _build(folder, usual=CompilerMissingError)  # as where a cache has been deployed


def _build(folder: Path, usual: type[Exception] | tuple[()]) -> None:
    """Of several processes, one builds."""
    try:
        command = compiling.command()
        with compiling.lock(folder):
            if not _load_from(folder):
                _load(compiling.build(command, folder))
    except usual:
        pass
    except (AutotuneError, ImportError, OSError) as error:
        if threading.main_thread().is_alive():
            warn_once(f"the native call path cannot be built, so each call takes some microseconds more: {error}")


def _load_from(folder: Path) -> bool:
    for library in compiling.built(folder):
        try:
            _load(library)
        except ImportError as error:  # built against other system libraries, say
            report_unusable(library, error)
        else:
            return True
    return False


def _load(library: Path) -> None:
    global module
    with _loading:
        if module is not None:
            return
        spec: Any = importlib.util.spec_from_file_location("autotune_native", library)
        loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
        module = loaded
        # Settings are interned, so equal ones have one address.
        settings.state.on_change = lambda active: module.set_settings(id(active) if active else 0)
        for user in list(_users):
            user.attach()


def forget() -> None:
    """Of every op: one's replay of its backward pass holds the choices of others."""
    if module is not None:
        module.next_generation()
        with _loading:
            users = list(_users)
        for user in users:
            user.forget()


def counts() -> dict[str, int]:
    return dict(zip(SOURCES, module.counts() if module else [0] * len(SOURCES), strict=True))


def _reset_in_fork() -> None:
    global _loading, _is_wanted
    _builds.clear()
    _loading, _is_wanted = threading.RLock(), threading.Event()


os.register_at_fork(after_in_child=_reset_in_fork)
