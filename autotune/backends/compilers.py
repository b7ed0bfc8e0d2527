"""Finds the compilers, tells their versions apart, and runs them."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

from ..core.errors import BuildError, CompilerMissingError
from ..core.workload import digest
from . import headers

# Each changes what TileLang or nvcc makes of a program.
_VARIABLES = ("TILELANG_LAYOUT_COST_MODEL", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_ANSWER_SECONDS = 10


def host_compiler() -> str:
    for name in filter(None, (os.environ.get("CXX"), "g++", "clang++", "c++")):
        if path := shutil.which(name):
            return path
    raise CompilerMissingError(
        "building a kernel needs a C++ compiler, and none is on PATH: install g++ (`apt install g++`) or set CXX"
    )


def nvcc() -> str:
    """Looks where TileLang will."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        path = shutil.which("nvcc", path=os.path.join(home, "bin"))
    else:
        path = shutil.which("nvcc") or _installed_nvcc() or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if path is None:
        raise CompilerMissingError(
            "building a CUDA kernel needs nvcc, and none was found: install the CUDA toolkit and put nvcc on PATH "
            "or set CUDA_HOME, or else `pip install 'cuda-toolkit[nvcc,cccl]==13.0.*'`"
        )
    return path


@cache
def _installed_nvcc() -> str | None:
    files = (file for package in metadata.distributions(name="nvidia-cuda-nvcc") for file in package.files or ())
    return next((str(file.locate()) for file in files if file.name == "nvcc"), None)


@cache
def tilelang_folder() -> Path:
    """Found without importing TileLang, which takes seconds."""
    spec = importlib.util.find_spec("tilelang")
    return Path(spec.origin).parent if spec and spec.origin else Path()


def folders(read: Iterable[str]) -> list[str]:
    """Where the headers are that come with the system, the compilers and TileLang, among those that a build read."""
    toolkits = [re.split("/(?:targets|include)/", path)[0] for path in read if path.endswith("/cuda_runtime.h")]
    homes = [Path("/usr"), Path(host_compiler()).resolve().parent.parent, *map(Path, toolkits)]
    return [str(tilelang_folder()), *(str(home / name) for home in homes for name in ("include", "lib", "targets"))]


def identity(compiler: str) -> str | None:
    """Of its version, its settings and TileLang's own headers. None if it does not answer."""
    version = _version(compiler, os.stat(compiler).st_mtime_ns)
    return version and digest([version, [os.environ.get(name) for name in _VARIABLES], _tilelang_headers()])


@cache
def _version(compiler: str, changed: int) -> str | None:
    try:
        return run([compiler, "--version"], _ANSWER_SECONDS) or None
    except (BuildError, OSError, subprocess.TimeoutExpired):
        return None


@cache
def _tilelang_headers() -> str:
    return headers.of_folder(tilelang_folder() / "src" / "tl_templates", "c*/**/*.h")  # cpp, cpu and cuda


def run(command: list[str], seconds: float | None = None) -> str:
    """What it printed. Its messages are in English, since they are searched and its version is compared."""
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env={**os.environ, "LC_ALL": "C"},
        timeout=seconds,
        check=False,
    )
    if done.returncode:
        raise BuildError(done.stderr or done.stdout or f"{command[0]} exited with status {done.returncode}")
    return done.stdout
