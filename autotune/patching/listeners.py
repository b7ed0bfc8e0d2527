"""Lets a command that patches a script's models know when the script makes its own choices."""

from collections.abc import Callable

before_patching: list[Callable[[], None]] = []


def announce() -> None:
    for listener in before_patching:
        listener()
