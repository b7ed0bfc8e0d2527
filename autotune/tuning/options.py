"""The options of a tuning run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ..core.errors import ArgumentError, suggest

SAMPLERS = ("model", "tpe", "random", "grid")


@dataclass(frozen=True)
class Options:
    """See `autotune.tune`."""

    trials: int = 64
    seed: int = 0
    sampler: str = "model"
    early_stop: bool = True
    warm_start: bool = True
    time_limit: float | None = None
    timeout: float = 30.0
    build_timeout: float = 300.0
    jobs: int | None = None
    force: bool = False

    IN_MANIFEST: ClassVar = (
        "trials", "seed", "sampler", "early_stop", "warm_start", "time_limit", "timeout", "build_timeout", "jobs",
    )  # fmt: skip

    @classmethod
    def merged(cls, *sources: Mapping[str, Any]) -> Options:
        """Later sources win, and None means not given."""
        return cls(**{name: value for source in sources for name, value in source.items() if value is not None})

    def __post_init__(self) -> None:
        for name, least in (("trials", 1), ("seed", 0), ("jobs", 1)):
            check_count(name, getattr(self, name), least)
        for name in ("time_limit", "timeout", "build_timeout"):
            value = getattr(self, name)
            if value is not None and (type(value) not in (int, float) or not 0 < value < 1e9):
                raise ArgumentError(f"{name} must be a positive number of seconds, not {value!r}")
        for name in ("early_stop", "warm_start", "force"):
            if not isinstance(getattr(self, name), bool):
                raise ArgumentError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if self.sampler not in SAMPLERS:
            raise ArgumentError(f"unknown sampler {self.sampler!r}; {suggest(self.sampler, SAMPLERS)}")


def check_count(name: str, value: Any, least: int) -> None:
    if value is not None and (type(value) is not int or not least <= value < 2**31):
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}")
