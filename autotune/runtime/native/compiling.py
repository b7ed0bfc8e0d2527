"""Builds the extension for this Python and PyTorch, and finds it again."""

from __future__ import annotations

import atexit
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

import torch

from ...backends.compilers import host_compiler
from ...core.errors import BuildError, CompilerMissingError
from ...core.versions import version_of
from ...core.workload import FULL_ALIGNMENT, digest
from ...store.binaries import is_intact, library_name
from ...store.files import Lock, make_folder, write_atomically

_SOURCE = Path(__file__).with_name("src")
_FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden", "-s", "-w", "-pipe")
_supervisors: set[subprocess.Popen[bytes]] = set()


def folder_in(cache_dir: Path) -> Path:
    return Path(os.environ.get("AUTOTUNE_NATIVE_DIR") or cache_dir / "native").absolute() / _identity()


@cache
def _identity() -> str:
    """The compiler is no part of it, so that a library still serves where there is none."""
    sources = [path.read_text(encoding="utf-8") for path in sorted(_SOURCE.iterdir())]
    versions = [str(torch.__version__), torch.version.git_version, version_of("apache-tvm-ffi")]
    return digest([sources, _FLAGS, FULL_ALIGNMENT, versions, sysconfig.get_config_var("EXT_SUFFIX")])


def built(folder: Path) -> list[Path]:
    """Machines whose system libraries differ may each have left one."""
    return [path for path in sorted(folder.glob("*.so")) if is_intact(path)]


def lock(folder: Path) -> Lock:
    make_folder(folder)
    return Lock(folder / "build.lock")


def command() -> list[str]:
    """Raises `CompilerMissingError` unless it can be built here. torch.utils.cpp_extension would need ninja too."""
    python, pytorch = Path(sysconfig.get_path("include")), Path(torch.__file__).parent
    if not (python / "Python.h").exists():
        raise CompilerMissingError(f"Python's headers are not in {python}: install them (`apt install python3-dev`)")
    tvm_ffi = Path(importlib.util.find_spec("tvm_ffi").origin).parent  # type: ignore[union-attr, arg-type]
    headers = [tvm_ffi / "include", pytorch / "include", pytorch / "include/torch/csrc/api/include", python]
    return [
        host_compiler(),
        *_FLAGS,
        f"-DAUTOTUNE_ALIGNMENT={FULL_ALIGNMENT}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{each}" for each in headers),
        str(_SOURCE / "module.cpp"),
        f"-L{pytorch / 'lib'}",
        *("-ltorch_python", "-ltorch_cpu", "-lc10", "-ldl"),
    ]


def build(command: list[str], folder: Path) -> Path:
    """Takes about a minute of one core."""
    tempfile.TemporaryFile(dir=folder).close()  # or each process would spend that minute in vain
    script = Path(__file__).with_name("supervisor.py")
    with subprocess.Popen(
        [sys.executable, "-I", "-S", script, str(os.getpid()), *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # so that it outlives a signal to our whole group, and clears up
    ) as supervisor:
        _supervisors.add(supervisor)
        try:
            library, messages = supervisor.communicate()
        finally:
            _supervisors.discard(supervisor)
            supervisor.terminate()
    if not library:
        lines = messages.decode(errors="replace").splitlines()
        raise BuildError(next((each for each in lines if "error" in each), "the compiler was stopped"))
    write_atomically(folder / library_name(library), library)
    return folder / library_name(library)


@atexit.register
def _stop() -> None:
    for supervisor in list(_supervisors):
        supervisor.terminate()
        supervisor.wait()


os.register_at_fork(after_in_child=_supervisors.clear)
