"""Runs a compiler at low priority, and prints the file that it makes. If the caller ends first, nothing is left.

It is run by path, as `supervisor.py CALLER_PID COMMAND...`, and imports nothing of ours, so that it starts at once.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

NICENESS = 10  # a tenth of a contested core; at 19, `autotune.wait()` would take an hour beside a busy program


def main(caller: int, command: list[str]) -> int:
    os.setpriority(os.PRIO_PROCESS, 0, max(NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
    stopped: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: stopped.append(number))
    with tempfile.TemporaryDirectory(prefix="autotune-") as folder:
        output, variables = Path(folder, "output"), {**os.environ, "TMPDIR": folder, "LC_ALL": "C"}
        compiler = subprocess.Popen([*command, "-o", output], stdout=sys.stderr, env=variables, start_new_session=True)
        while compiler.returncode is None:
            if stopped or os.getppid() != caller:
                os.killpg(compiler.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                compiler.wait(0.1)
        library = b"" if compiler.returncode else output.read_bytes()
    sys.stdout.buffer.write(library)
    return 1 if compiler.returncode else 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
