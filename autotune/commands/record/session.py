"""A recording, from its start to its manifest. Nothing here imports PyTorch.

Run as a program, this is the recording's keeper: it writes the manifest if its parent dies without doing so.
"""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...core.errors import AutotuneError
from . import FOLDERS
from .document import Document
from .journal import Sighting, read_journals
from .output import Output


@contextmanager
def recording(path: str | os.PathLike[str], warn: Callable[[str], None]) -> Iterator[None]:
    output, owner = Output.checked(path), os.getpid()
    folder, outer = Path(tempfile.mkdtemp(prefix="autotune-recording-")), os.environ.get(FOLDERS)
    keeper = subprocess.Popen(
        [sys.executable, "-m", __name__, folder, output.path, output.header, output.found],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # what ends the script's process group must not end the keeper
    )
    os.environ[FOLDERS] = os.pathsep.join(filter(None, [outer, str(folder)]))
    try:
        yield
    finally:
        os.environ.pop(FOLDERS, None)
        os.environ.update({FOLDERS: outer} if outer else {})
        if os.getpid() == owner:  # a forked child may leave the block too
            try:
                _finish(folder, output, warn)
            except OSError as error:
                _dismiss(keeper)
                raise AutotuneError(f"cannot write the recording to {output.path}: {error.strerror}") from None
            _dismiss(keeper)  # not reached after a second Ctrl-C, so that the keeper finishes the job


def _dismiss(keeper: subprocess.Popen[bytes]) -> None:
    keeper.kill()
    keeper.communicate()


def _finish(folder: Path, output: Output, warn: Callable[[str], None]) -> None:
    counted = list(read_journals(folder))
    usable = [(sighting, calls) for sighting, calls in counted if not sighting.problem]
    if usable:
        document = Document.of(usable, output.path.parent)
        try:
            kept = output.write(document)
        except OSError:
            _say(f"the recording follows, since it cannot be written:\n{document.text(output.header)}")
            shutil.rmtree(folder, ignore_errors=True)
            raise
        rows = [row for rows in document.rows.values() for row in rows]
        _say(
            f"recorded {len(rows)} workload(s) and {sum(row.get('calls', 1) for row in rows)} call(s) in {output.path}"
        )
        if kept:
            _say(f"the earlier {output.path.name} is kept as {kept.name}")
        for flags in sorted({_flags(sighting) for sighting, _ in usable}):
            _say(f"to tune them: autotune tune {shlex.quote(str(output.path))}{flags}")
    shutil.rmtree(folder, ignore_errors=True)
    for op, problem in sorted({(sighting.op, sighting.problem) for sighting, _ in counted if sighting.problem}):
        warn(f"{op} is left out of the recording: {problem}")
    if not counted:
        warn(
            f"no op of autotune was called, so {output.path.name} was not written; "
            "to run a model's layers on the ops, use `model = autotune.patch(model)`"
        )


def _flags(sighting: Sighting) -> str:
    """A CPU winner is for one thread count, and launchers such as torchrun change it."""
    return f" --device cpu --threads {sighting.threads}" if sighting.kind == "cpu" else ""


def _say(message: str) -> None:
    with suppress(OSError):  # the terminal may be gone
        print(message, file=sys.stderr)


def _keep(folder: str, path: str, header: str, found: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a cluster's scheduler signals every process
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()  # returns when the parent and its forks are gone
    if os.path.isdir(folder):
        _finish(Path(folder), Output(Path(path), header, found), lambda message: _say(f"warning: {message}"))


if __name__ == "__main__":
    _keep(*sys.argv[1:])
