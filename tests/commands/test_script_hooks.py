import os
import subprocess
import sys

import pytest

from autotune.commands.script.hooks import after_import

FILES = {
    "library.py": "whole = True",
    "hook.py": "import library, autotune_part\ndef greet(): print('hook', library.whole, autotune_part.whole)",
    "autotune_part.py": "import library\nwhole = True",
    "sitecustomize.py": "theirs = True",
}


@pytest.fixture
def run(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    plain = os.environ | {"PYTHONPATH": str(tmp_path)}

    def run(code, hooked=True, **more):
        once = after_import("library", "hook:greet", plain | more)
        environment = after_import("library", "hook:greet", once) if hooked else plain
        done = subprocess.run([sys.executable, "-uc", code], env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run


@pytest.mark.parametrize("first", ["library", "autotune_part"])
def test_a_hook_runs_once_in_each_process_when_all_is_imported(run, first):
    child = f"import {first}; print('after'); import library, autotune_part"
    code = f"{child}; import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert run(code) == ["hook True True", "after"] * 2


@pytest.mark.quick
def test_a_process_without_the_library_and_a_worker_are_left_alone(run):
    assert run("import importlib.util; importlib.util.find_spec('library').loader.get_source('library')") == []
    assert run("import library", AUTOTUNE_WORKER_TEMP="folder") == []


def test_the_script_keeps_its_path_its_sitecustomize_and_its_loaders(run):
    code = "import sys, sitecustomize, library; print(sys.path, sitecustomize.theirs, type(library.__spec__.loader))"
    assert run(code)[1:] == run(code, hooked=False)


def test_a_script_that_hides_our_package_is_told_so(tmp_path):
    (tmp_path / "library.py").touch()
    (script := tmp_path / "autotune.py").write_text("import library")
    environment = after_import("library", "autotune:patch_tilelang")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert (done.returncode, f"{script} hides the package autotune" in done.stderr) == (1, True)
