"""Installed away from the checkout, from a wheel and from a git URL, it tunes and dispatches."""

import json
import shutil
import site
import subprocess
import sys
import venv
from importlib.metadata import metadata, version

import pytest
from helpers import ROOT
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

CALL = """
import json, torch, autotune
autotune.configure(cache_dir="cache", allow_torch=False)
autotune.ops.batch_norm(torch.randn(4, 8, 32), *(torch.rand(8) for _ in range(4)), training=True)
print(json.dumps([autotune.__file__, autotune.stats()["exact"]]))
"""
# By the installed files alone, and then by tracing a winner of each op.
SHIPPED = """
import collections, json, pathlib, sys
from autotune.commands.cache.inventory import stored_winners
from autotune.commands.cache.selection import Selection
found = stored_winners(pathlib.Path("nothing"), Selection())
statuses, was_light = collections.Counter(each.status for each in found), "tilelang" not in sys.modules
samples = {each.kernels.op: each for each in found}.values()
traced = {each: each.kernels.request(each.winner.config).program.key for each in samples}
changed = [str(each.path) for each, program in traced.items() if program != each.winner.program]
print(json.dumps([statuses, was_light, changed]))
"""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def winners_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.json")}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_tunes_and_dispatches(origin, tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, cwd=source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "All"],
        ):
            run("git", *arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"

    # The new environment borrows this one's libraries by path, which leaves out its editable install of the project.
    venv.create(tmp_path / "env")
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    interpreter = tmp_path / "env" / "bin" / "python"
    run(
        interpreter,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--ignore-installed",
        requirement,
        cwd=tmp_path,
    )
    shutil.rmtree(source)
    assert {path.name for path in packages.iterdir() if path.is_dir() and "." not in path.name} == {
        "autotune",
        "autotune_kernels",
    }
    assert winners_in(packages / "autotune_kernels" / "cache") == winners_in(ROOT / "cache") != set()
    native = "autotune/runtime/native/src"
    assert {path.name for path in (packages / native).iterdir()} == {path.name for path in (ROOT / native).iterdir()}

    if origin == "wheel":
        shipped = run("env", "AUTOTUNE_SHIPPED_WINNERS=1", interpreter, "-c", SHIPPED, cwd=tmp_path)
        assert json.loads(shipped) == [{"current": len(list(ROOT.glob("cache/*/*/*.json")))}, True, []]

    (tmp_path / "m.yaml").write_text("batch_norm: {workloads: [{x_shape: [4, 8, 32], training: true}]}")
    run(
        tmp_path / "env" / "bin" / "autotune",
        "tune",
        "m.yaml",
        "--trials",
        "2",
        "--device",
        "cpu",
        "--cache-dir",
        "cache",
        cwd=tmp_path,
    )
    assert json.loads(run(interpreter, "-c", CALL, cwd=tmp_path)) == [str(packages / "autotune" / "__init__.py"), 1]


def test_every_pin_installs_on_the_oldest_python():
    oldest = metadata("tilelang-autotune")["Requires-Python"].removeprefix(">=")
    lines = (line.partition("#")[0].strip() for line in (ROOT / "constraints.txt").read_text().splitlines())
    pins = [Requirement(line) for line in lines if line]
    pins = [pin for pin in pins if not pin.marker or pin.marker.evaluate({"python_version": oldest})]
    names = [pin.name for pin in pins if version(pin.name) in pin.specifier]  # only these have their metadata here
    assert "tilelang" in names
    assert [name for name in names if oldest not in SpecifierSet(metadata(name).get("Requires-Python", ""))] == []
