"""Runs a command as if nothing stood between it and our caller."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ...core.errors import ArgumentError

_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80

Mask = set[int | signal.Signals]


@contextmanager
def signals_held() -> Iterator[Mask]:
    """`spawn` and `wait` go inside, with any work that a second Ctrl-C must not cost. Gives the caller's own mask."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if our caller ignores it, there would be no status to wait for
    try:
        yield mask
    finally:
        while signal.sigtimedwait(_PASSED_ON, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def spawn(command: Sequence[str], environment: Mapping[str, str], mask: Mask) -> int:
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    try:
        return os.posix_spawnp(command[0], list(command), environment, setsigmask=mask, setsigdef=ignored_by_python)
    except (OSError, ValueError) as error:
        hint = f"; try `-- python {command[0]}`" if command[0].endswith(".py") else ""
        raise ArgumentError(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}{hint}") from None


def wait(child: int) -> int:
    """Passes signals on, and gives the exit status as a shell does: 128 + N after signal N."""
    while True:
        received = signal.sigwaitinfo({*_PASSED_ON, signal.SIGCHLD})
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        # The terminal sends Ctrl-C to the child itself, and a second one would interrupt its clean-up.
        typed = received.si_signo in _FROM_KEYBOARD and received.si_code == _SI_KERNEL
        if received.si_signo in _PASSED_ON and not typed:
            os.kill(child, received.si_signo)


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    with signals_held() as mask:
        return wait(spawn(command, environment, mask))
