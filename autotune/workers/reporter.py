"""How a job tells its caller what it is doing, and what went wrong."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection

from ..checking.check import WrongResultError
from ..core.errors import AutotuneError, BuildError, MachineError, is_shortage, whole_message
from ..core.text import headline
from ..runtime.kernels import is_refusal
from .events import Event, Step, Warned

_BROKEN_CARD = re.compile(
    r"ECC|NVLINK|DEVICES?_UNAVAILABLE|busy or unavailable|fallen off|SYSTEM_NOT_READY|COOPERATIVE_LAUNCH_TOO"
)
_PREPARATION_SECONDS = 900.0
_LONGEST_MESSAGE = 32_000


class UnsoundError(Exception):
    """Ends a job whose process can no longer be trusted."""


class Reporter:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.sound = True  # if not, the worker is replaced after this job

    def send(self, event: Event) -> None:
        self._connection.send(event)

    def step(self, suspects: Sequence[int], seconds: float | None) -> None:
        self.send(Step(list(suspects), seconds))

    def preparing(self) -> None:
        """A fault now is the workload's, and no config's."""
        self.step([], _PREPARATION_SECONDS)

    @contextmanager
    def tolerating(self, problem: str) -> Iterator[None]:
        """Turn an error into a warning. It may have left a graph capture half done, so the worker is then replaced."""
        try:
            yield
        except Exception as error:
            self.sound = False
            self.send(Warned(f"{problem}: {headline(classify(error)[1])}"))


def classify(error: BaseException) -> tuple[str, str]:
    """A trial's status and whole message."""
    message = _bounded(whole_message(error))
    if is_shortage(error):
        return "memory", f"out of memory or disk: {message}"
    if isinstance(error, WrongResultError):
        return "wrong", message
    if isinstance(error, MachineError) or is_refusal(str(error)) or _BROKEN_CARD.search(str(error)):
        return "machine", " ".join(str(error).split())[:1000]
    if isinstance(error, AutotuneError):
        return "build" if isinstance(error, BuildError) else "error", message
    return "error", f"{type(error).__name__}: {message}"


def _bounded(message: str) -> str:
    """A log keeps one for each failed config, and a compiler can write megabytes about a C++ template."""
    if (excess := len(message) - _LONGEST_MESSAGE) <= 0:
        return message
    half = _LONGEST_MESSAGE // 2
    return f"{message[:half]}\n[{excess:,} characters are left out; with_config gives them all]\n{message[-half:]}"
