"""What a worker says during a job. An `index` counts the kernels that the job was given."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..store.binaries import Binary
    from ..store.trials import Trial
    from ..timing.ceilings import Ceilings
    from ..timing.summary import Summary


class Event:
    pass


@dataclass
class Step(Event):
    """If the worker now dies, or is silent for this long, these kernels are the suspects."""

    suspects: Sequence[int]
    seconds: float | None
    process: int = field(default_factory=os.getpid)


@dataclass
class Warned(Event):
    message: str


@dataclass
class Traced(Event):
    """`pickled` is the program, for a caller that is to hand it on."""

    index: int
    key: str
    pickled: bytes | None = None


@dataclass
class Unreadable(Event):
    """A program that this builder cannot load. It may use an intrinsic that only the caller has registered."""

    index: int


@dataclass
class Built(Event):
    index: int
    binary: Binary


@dataclass
class Failed(Event):
    """A kernel's build or check. `status` is as a trial's."""

    index: int
    status: str
    message: str
    features: dict[str, float] = field(default_factory=dict)  # of a program that cannot launch


@dataclass
class Tried(Event):
    index: int
    trial: Trial
    is_outvoted: bool = False  # for now, by the other configs


@dataclass
class Floor(Event):
    time_us: float | None


@dataclass
class Timed(Event):
    """Times that were taken in turns."""

    kernels: list[Summary]
    alone: list[Summary]  # of one call at a time, where that was measured too
    baselines: dict[str, Summary]
    host_us: dict[str, float] = field(default_factory=dict)
    checks: dict[int, str] = field(default_factory=dict)  # how each kernel has passed a vote
    between: dict[int | str, Summary] = field(default_factory=dict)  # in the middle of a range, by index or baseline

    @property
    def judged(self) -> list[Summary]:
        """The kernels' times over all the sizes that were timed."""
        return [each.mean_with(self.between.get(index, each)) for index, each in enumerate(self.kernels)]


@dataclass
class CeilingsMeasured(Event):
    ceilings: Ceilings


@dataclass
class Done(Event):
    """A job's last event. A worker that is not `sound` is replaced."""

    sound: bool


@dataclass
class Lost(Event):
    """The last event of a job that raised, hung or died. With no suspects, the fault is the workload's."""

    status: str
    message: str
    suspects: Sequence[int] = ()
