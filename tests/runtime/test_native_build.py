"""How the extension gets built. A script stands in for the compiler, which would take a minute each time."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from helpers import python, wait_until

import autotune
from autotune.runtime import native
from autotune.runtime.native import compiling, extension

CALL = """
import json, sys, warnings, torch, autotune
from autotune.runtime import native
autotune.configure(on_miss="torch")
with warnings.catch_warnings(record=True) as warned:
    assert autotune.ops.relu(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
    native.wait()
assert autotune.ops.relu(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
print(json.dumps([autotune.ops.relu.native.call is not None, [str(each.message) for each in warned]]))
"""


@pytest.fixture
def compiler(tmp_path):
    """Takes the script's body, and gives the variables under which it builds into an empty cache."""

    def variables(body):
        script = tmp_path / "compiler"
        script.write_text(f"#!/bin/sh\necho $$ >> {tmp_path}/runs\nfor output; do :; done\n{body}\n")
        script.chmod(0o755)
        (tmp_path / "temporary").mkdir(exist_ok=True)
        folders = {"AUTOTUNE_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path / "temporary")}
        return {"CXX": str(script), "AUTOTUNE_NATIVE_DIR": "", "AUTOTUNE_ALLOW_NATIVE": "1", **folders}

    return variables


@pytest.fixture
def library():
    with autotune.configure(allow_native=True):
        native.wait()
    return Path(extension.module.__file__)


def test_ranks_build_it_once_in_place_of_a_damaged_one(compiler, library, tmp_path):
    damaged = tmp_path / "cache" / "native" / library.parent.name / library.name
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(library.read_bytes()[:5000])
    variables = compiler(f'sleep 1; cp {library} "$output"')
    with ThreadPoolExecutor() as ranks:
        assert list(ranks.map(lambda _: python(CALL, **variables), range(2))) == [[True, []]] * 2
    assert len((tmp_path / "runs").read_text().split()) == 1
    assert compiling.built(damaged.parent) == [damaged]


def test_python_serves_with_one_warning_if_the_compiler_fails(compiler):
    is_native, (warning,) = python(CALL, **compiler("echo 'module.cpp:1: error: too old' >&2; exit 1"))
    assert not is_native
    assert "error: too old" in warning


def test_cache_build_builds_it_though_another_is_loaded(compiler, library, tmp_path, monkeypatch):
    for name, value in compiler(f'cp {library} "$output"').items():
        monkeypatch.setenv(name, value)
    with native.building_into(tmp_path / "cache"):
        pass
    assert [each.name for each in tmp_path.glob("cache/native/*/*.so")] == [library.name]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=lambda each: each.name)
def test_a_program_that_ends_meanwhile_leaves_nothing_behind(ending, compiler, tmp_path):
    variables = compiler(f'touch "$TMPDIR/partial.o"; sleep 100 & echo $! > {tmp_path}/child; wait')
    with subprocess.Popen([sys.executable, "-c", CALL], env=os.environ | variables, start_new_session=True) as program:
        wait_until(lambda: (tmp_path / "child").exists() and (tmp_path / "child").read_text())
        started = psutil.Process(program.pid).children(recursive=True)
        assert min(each.nice() for each in started) >= 10
        os.killpg(program.pid, ending)
    wait_until(lambda: not any(map(is_running, started)), 20)
    assert not list((tmp_path / "temporary").glob("autotune-*"))
    assert not list(tmp_path.glob("cache/native/*/*.so"))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
