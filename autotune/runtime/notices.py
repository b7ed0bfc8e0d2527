"""Tells the user what a program is waiting for. These are no warnings, which a program may have turned into errors."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

PATIENCE_SECONDS = 2.0
_PAUSE_SECONDS = 0.5
_LEAST_SECONDS = 0.2  # of a wait that is worth a line of its own

_thread = threading.local()


def say(message: str) -> None:
    """On stderr, unless the program has set up logging."""
    logging.getLogger("autotune").warning("autotune: %s", message)


@contextmanager
def waiting_for(text: str) -> Iterator[None]:
    """Says so once the wait has grown long. Waits with hardly a pause between them, as in a first step, add up."""
    now = time.monotonic()
    if now - getattr(_thread, "ended", -_PAUSE_SECONDS) >= _PAUSE_SECONDS:
        _thread.began, _thread.said = now, None
    is_said = threading.Event()

    def tell() -> None:
        is_said.set()
        say(f"waiting for {text}")

    timer = threading.Timer(max(_thread.began + PATIENCE_SECONDS - now, _LEAST_SECONDS), tell)
    timer.daemon = True
    if text != _thread.said:
        with suppress(RuntimeError):  # the interpreter is shutting down
            timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _thread.ended = time.monotonic()
        if is_said.is_set():
            _thread.said = text
