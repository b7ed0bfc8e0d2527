"""Runs the command behind `autotune record` as if nothing stood between it and its caller."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence

from ...core.errors import ArgumentError, warn_once
from ..options import RecordOptions
from .session import recording

_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80


def record_command(options: RecordOptions) -> int:
    """The command's exit status as a shell gives it: 128 + N after signal N."""
    # Blocked until the manifest is written, so that a second Ctrl-C cannot cost it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if our caller ignores it, there would be no status to wait for
    started = False
    try:
        with recording(options.output, lambda message: warn_once(message) if started else None):
            child = _spawn(options.command, mask)
            started = True
            return _wait(child)
    finally:
        while signal.sigtimedwait(_PASSED_ON, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _spawn(command: Sequence[str], mask: set[int | signal.Signals]) -> int:
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    try:
        return os.posix_spawnp(command[0], list(command), os.environ, setsigmask=mask, setsigdef=ignored_by_python)
    except (OSError, ValueError) as error:
        hint = f"; try `-- python {command[0]}`" if command[0].endswith(".py") else ""
        raise ArgumentError(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}{hint}") from None


def _wait(child: int) -> int:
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
