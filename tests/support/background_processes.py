"""Starts background builds in forks of itself, which spares each the import of PyTorch, and prints what they did."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch
from helpers import wait_until

import autotune
import autotune.commands.misses
from autotune import ops

FOLDER, TEMPORARY = Path(sys.argv[1]), Path(os.environ["TMPDIR"])
RUNS, STALL, LOADER = FOLDER / "runs", FOLDER / "stall", FOLDER / "loader"
COMPILER = f"""#!/bin/sh
case "$*" in *kernels.cpp*) nice >> {RUNS}; test -e {STALL} && sleep 600;; esac
exec {shutil.which("g++")} "$@"
"""


def call(size=8):
    return ops.neg.nowait(torch.ones(size))


def fork(body):
    """The child ends as a program does."""
    if (pid := os.fork()) == 0:
        sys.exit(body())
    return pid


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def left_behind():
    """Workers have the temporary folder in their environment."""
    found = [path.name for path in TEMPORARY.glob("autotune-*")]
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"AUTOTUNE_WORKER_TEMP={TEMPORARY}".encode() in (process / "environ").read_bytes():
                found.append((process / "cmdline").read_text())
    return found


def after(pid, status):
    assert status_of(pid) == status
    with suppress(AssertionError):
        wait_until(lambda: not left_behind(), 20 if status < 0 else 0.1)
    return left_behind()


def rank():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # one builder, so one batch
    call(8), call(9), autotune.wait(), call(8), call(9)
    return autotune.stats()["default"] + 100 * ("tilelang" in sys.modules)


def exits():
    call(10), wait_until(left_behind)
    status_of(fork(lambda: call(10) is None))  # a fork that uses the layer too, and ends first


def interrupted():
    call(10), wait_until(left_behind)
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with suppress(KeyboardInterrupt):
        autotune.wait()
        return 1


def killed_at_once():
    call(10), wait_until(left_behind), os.kill(os.getpid(), signal.SIGKILL)


def killed_while_compiling():
    call(10), wait_until(RUNS.exists)
    LOADER.write_text(str(fork(lambda: os.closerange(1, 3) or time.sleep(60))))  # as a DataLoader's worker
    os.kill(os.getpid(), signal.SIGKILL)


(FOLDER / "c++").write_text(COMPILER)
(FOLDER / "c++").chmod(0o755)
os.environ["CXX"] = str(FOLDER / "c++")
autotune.configure(cache_dir=FOLDER / "cache", on_miss="default", allow_torch=True, allow_native=False)
statuses = [status_of(pid) for pid in [fork(rank) for _ in range(8)]]
runs = RUNS.read_text().split()
ranks = {"served": [each % 100 for each in statuses], "imported TileLang": sum(each >= 100 for each in statuses)}
ranks |= {"compiler runs": len(runs), "libraries": len(list(FOLDER.glob("cache/binaries/*.so")))}
RUNS.unlink(), STALL.touch()
results = {
    "ranks": ranks,
    "niceness": int(runs[0]),
    "exit": after(fork(exits), 0),
    "Ctrl-C in wait": after(fork(interrupted), 0),
    "SIGKILL at once": after(fork(killed_at_once), -signal.SIGKILL),
    "SIGKILL beside a fork": after(fork(killed_while_compiling), -signal.SIGKILL),
}
os.kill(int(LOADER.read_text()), signal.SIGKILL)
print(json.dumps(results))
