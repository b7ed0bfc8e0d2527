"""All that a call may ask of the layers above. A warm call asks nothing, so they are imported only on a miss."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ..backends.request import Request
from ..checking.given import GivenTensors, Kept
from ..core.device import Device
from ..core.workload import Workload
from ..definition.op import Op
from ..store.binaries import Binary
from ..store.proofs import Sizes

if TYPE_CHECKING:
    from .background import Job

Counter = Callable[[Sequence[Any]], AbstractContextManager[None]]


class MissHandler(Protocol):
    def prepare_check(self, device: Device) -> None:
        """Returns at once. A check is coming, once a kernel has been built."""

    def check(
        self, request: Request, binary: Binary, cache_dir: Path, tensors: GivenTensors | None, kept: Kept
    ) -> tuple[str, str, Sizes]:
        """A trial's status or `unchecked`, its message, and the range of each dynamic size that was checked."""

    def prepare(self, job: Job) -> None:
        """Returns at once, and has the job done in the background."""

    def resume(self) -> None:
        """Takes up the parked jobs that are now awaited."""

    def tune(self, op: Op, workload: Workload, device: Device, cache_dir: Path, tensors: GivenTensors | None) -> None:
        """Stores a winner, or raises `BuildError`."""

    def tune_call(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`my_op.tune`."""

    def counter(self, recordings: Sequence[str], op: Op, workload: Workload, kind: str) -> Counter:
        """Its context goes around each call of the workload, to count it in the recordings that are under way."""


def handler() -> MissHandler:
    from ..commands import misses

    return misses
