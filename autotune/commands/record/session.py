"""A recording, from its start to its manifest. Nothing here imports PyTorch.

Run as a program, this is the recording's watchdog: it writes the manifest if its parent dies without doing so.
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
from dataclasses import dataclass, field
from pathlib import Path

from ...core.environment import RECORDINGS
from ...core.errors import AutotuneError
from .document import Document
from .journal import RecordedWorkload, read_journals
from .output import Output
from .share import describe_shares
from .tensor_folder import ask_for_tensors, keep_only


@dataclass
class Summary:
    """It is filled in when the recording ends."""

    advises: bool = True  # whether to say then how to tune it
    tunings: list[list[str]] = field(default_factory=list)  # the arguments of each `autotune` command that does so
    has_patched: bool = False  # a model, where the script did not

    def advise(self) -> None:
        for arguments in self.tunings:
            say(f"to tune them: autotune {shlex.join(arguments)}")


@contextmanager
def recording(
    path: str | os.PathLike[str], warn: Callable[[str], None], advises: bool = True, keeps_tensors: bool = False
) -> Iterator[Summary]:
    output, owner, summary = Output.checked(path), os.getpid(), Summary(advises)
    folder, outer = Path(tempfile.mkdtemp(prefix="autotune-recording-")), os.environ.get(RECORDINGS)
    if keeps_tensors:
        ask_for_tensors(folder, output.path)
    watchdog = subprocess.Popen(
        [sys.executable, "-m", __name__, folder, output.path, output.header, output.found],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # what ends the script's process group must not end the watchdog
    )
    os.environ[RECORDINGS] = os.pathsep.join(filter(None, [outer, str(folder)]))
    try:
        yield summary
    finally:
        os.environ.pop(RECORDINGS, None)
        os.environ.update({RECORDINGS: outer} if outer else {})
        if os.getpid() == owner:  # a forked child may leave the block too
            try:
                _finish(folder, output, warn, summary)
            except OSError as error:
                _dismiss(watchdog)
                raise AutotuneError(f"cannot write the recording to {output.path}: {error.strerror}") from None
            _dismiss(watchdog)  # not reached after a second Ctrl-C, so that the watchdog finishes the job


def _dismiss(watchdog: subprocess.Popen[bytes]) -> None:
    watchdog.kill()
    watchdog.communicate()


def _finish(folder: Path, output: Output, warn: Callable[[str], None], summary: Summary) -> None:
    counted = list(read_journals(folder))
    usable = [(recorded, calls) for recorded, calls in counted if not recorded.problem]
    if usable:
        document = Document.of(usable, output.path.parent)
        try:
            kept = output.write(document)
        except OSError:
            keep_only(folder, [row for rows in document.rows.values() for row in rows])
            say(f"the recording follows, since it cannot be written:\n{document.text(output.header)}")
            shutil.rmtree(folder, ignore_errors=True)
            raise
        rows = [row for rows in document.rows.values() for row in rows]
        say(f"recorded {len(rows)} workload(s) and {sum(row.get('calls', 1) for row in rows)} call(s) in {output.path}")
        if files := keep_only(folder, rows):
            size = sum(file.stat().st_size for file in files)
            say(f"the tensors of {len(files)} call(s) are in {files[0].parent}, which takes {size / 1e6:,.1f} MB")
        if kept:
            say(f"the earlier {output.path.name} is kept as {kept.name}")
        for line in describe_shares(folder):
            say(line)
        summary.has_patched = {recorded.patched_by for recorded, _ in usable} - {None} == {"command"}
        summary.tunings = [["tune", str(output.path), *flags] for flags in sorted({_flags(each) for each, _ in usable})]
        if summary.advises:
            summary.advise()
    else:
        keep_only(folder, [])
    shutil.rmtree(folder, ignore_errors=True)
    for op, problem in sorted({(recorded.op, recorded.problem) for recorded, _ in counted if recorded.problem}):
        warn(f"{op} is left out of the recording: {problem}")
    if not counted:
        warn(
            f"no op of autotune was called, so {output.path.name} was not written; "
            "a model needs layers that autotune.patch knows, and must be patched: by that call, or by "
            "`autotune record`, which reaches a process through PYTHONPATH"
        )


def _flags(recorded: RecordedWorkload) -> tuple[str, ...]:
    """A CPU winner is for one thread count, and launchers such as torchrun change it."""
    return ("--device", "cpu", "--threads", str(recorded.threads)) if recorded.kind == "cpu" else ()


def say(message: str) -> None:
    with suppress(OSError):  # the terminal may be gone
        print(message, file=sys.stderr)


def _watch(folder: str, path: str, header: str, found: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a cluster's scheduler signals every process
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()  # returns when the parent and its forks are gone
    if os.path.isdir(folder):
        _finish(Path(folder), Output(Path(path), header, found), lambda message: say(f"warning: {message}"), Summary())


if __name__ == "__main__":
    _watch(*sys.argv[1:])
