"""`configure`, and the environment variables that set the same things."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ..core import environment, home
from ..core.errors import ArgumentError, suggest

MISS_POLICIES = ("nearest", "default", "tune", "torch", "error")
_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Settings:
    """Compared by identity, which is cheap enough for every call; `_intern` makes equal ones identical."""

    cache_dir: Path
    on_miss: str
    allow_torch: bool
    allow_grid_barriers: bool = True
    allow_native: bool = True
    label: str = field(default_factory=lambda: f"settings{next(_numbers)}_")  # for Dynamo, which guards on text


class _State:
    active: Settings | None = None  # None until first needed, so that the environment is read late
    on_change: Callable[[Settings | None], None] | None = None

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if self.on_change is not None:
            self.on_change(self.active)


state = _State()


_intern = cache(Settings)


def _checked_policy(on_miss: str, origin: str) -> str:
    if on_miss not in MISS_POLICIES:
        raise ArgumentError(f"{origin} cannot be {on_miss!r}; {suggest(on_miss, MISS_POLICIES)}")
    return on_miss


def _checked_switch(name: str, value: bool | None, previous: bool) -> bool:
    if value not in (None, True, False):
        raise ArgumentError(f"{name} must be True or False, not {value!r}")
    return previous if value is None else bool(value)


def as_folder(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        raise ArgumentError(f"cannot tell where {path} is, since there is no such home folder") from None


def current() -> Settings:
    if state.active is None:
        state.active = _intern(
            as_folder(os.environ.get("AUTOTUNE_CACHE_DIR") or home.default_cache()),
            _checked_policy(os.environ.get("AUTOTUNE_ON_MISS") or "nearest", "AUTOTUNE_ON_MISS"),
            environment.switch("AUTOTUNE_ALLOW_TORCH"),
            environment.switch("AUTOTUNE_ALLOW_GRID_BARRIERS"),
            environment.switch("AUTOTUNE_ALLOW_NATIVE"),
        )
    return state.active


class _Restore:
    def __init__(self, previous: Settings) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        state.active = self._previous


def configure(
    cache_dir: str | os.PathLike[str] | None = None,
    on_miss: str | None = None,
    allow_torch: bool | None = None,
    allow_grid_barriers: bool | None = None,
    allow_native: bool | None = None,
) -> _Restore:
    """Change settings for the whole process, or in a `with` block until it ends. Those left out stay as they are.

    Args:
        cache_dir: Where winners are read and written.
        on_miss: What serves a workload that has no winner: `nearest`, `default`, `tune`, `torch` or `error`.
        allow_torch: Whether PyTorch may serve a call where it measured faster, or where no kernel can.
        allow_grid_barriers: Whether to run kernels whose blocks wait for each other, and so need the whole card at
            once. If not, a workload's runner-up serves it.
        allow_native: Whether to build and use the C++ extension that makes warm calls cheaper for the host.

    >>> with configure(on_miss="error"):
    ...     current().on_miss
    'error'
    """
    previous = current()
    state.active = _intern(
        previous.cache_dir if cache_dir is None else as_folder(cache_dir),
        previous.on_miss if on_miss is None else _checked_policy(on_miss, "on_miss"),
        _checked_switch("allow_torch", allow_torch, previous.allow_torch),
        _checked_switch("allow_grid_barriers", allow_grid_barriers, previous.allow_grid_barriers),
        _checked_switch("allow_native", allow_native, previous.allow_native),
    )
    return _Restore(previous)
