import json
import shutil
import signal
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from helpers import SUPPORT, tune
from kept_workers import kept_pool
from stored_winners import changed

from autotune.cli import main
from autotune.core.device import choose
from autotune.definition import registry
from autotune.manifest.imports import import_ops
from autotune.runtime.dispatch import forget_plans
from autotune.store import winners


@pytest.fixture(scope="session")
def tuned_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maintained")
    document = {
        "imports": [str(SUPPORT / "toy_ops.py"), str(SUPPORT / "faulty_ops.py")],
        "scaled_sine": {"space": {"block": [8]}, "workloads": [{"x_shape": [64]}]},
        "accumulate": {"workloads": [{"x_shape": [1000], "total_shape": [1000]}]},
    }
    (folder / "manifest.yaml").write_text(yaml.safe_dump(document))
    assert [each.status for each in tune(folder / "manifest.yaml", cache_dir=folder / "cache")] == ["tuned"] * 2
    return folder / "cache"


@dataclass
class Cache:
    """A cache folder, and the `autotune cache` command on it, run in this process."""

    folder: Path
    capsys: pytest.CaptureFixture
    monkeypatch: pytest.MonkeyPatch

    def run(self, *arguments, status=0):
        self.monkeypatch.setattr(sys, "argv", ["", "cache", *map(str, arguments), "--cache-dir", str(self.folder)])
        self.capsys.readouterr()
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:  # noqa: PT012
            warnings.simplefilter("always")
            main()
        output = self.capsys.readouterr()
        assert ended.value.code == status, output
        return output

    def json(self, *arguments, status=0):
        return json.loads(self.run(*arguments, "--json", status=status).out)

    def statuses(self, *arguments, status=0):
        return [each["status"] for each in self.json(*arguments, status=status)["workloads"]]

    def copy(self, name, empty=False):
        other = Cache(self.folder.with_name(name), self.capsys, self.monkeypatch)
        if not empty:
            shutil.copytree(self.folder, other.folder)
        return other

    def files(self):
        paths = (path for path in self.folder.rglob("*") if path.is_file() and path.suffix != ".lock")
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in paths}

    def winner(self, op="scaled_sine"):
        (path,) = (self.folder / "winners" / choose("cpu").name / op).glob("*.json")
        return path

    def read(self, op="scaled_sine"):
        return json.loads(self.winner(op).read_text())

    def edit(self, op="scaled_sine", **changes):
        self.winner(op).write_text(json.dumps(changed(self.read(op), **changes)))
        forget_plans()

    def add_for(self, device, root=None, **changes):
        """The winner of scaled_sine, as if it had been tuned on another device."""
        path = (root or self.folder / "winners") / device.name / "scaled_sine" / self.winner().name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(changed(self.read(), device={"name": device.name, **device.to_json()}, **changes)))
        return path


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    monkeypatch.setattr(winners, "shipped_folder", lambda: tmp_path / "shipped")
    return tmp_path / "shipped"


@pytest.fixture
def stocked(tuned_once, cache, shipped, capsys, monkeypatch):
    """The active cache, with a winner of scaled_sine and one of accumulate."""
    shutil.copytree(tuned_once, cache)
    for name in ("toy_ops.py", "faulty_ops.py"):
        import_ops(name, SUPPORT)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("autotune.cli.common.WorkerPool", kept_pool)
    return Cache(cache, capsys, monkeypatch)


@pytest.fixture
def forget_op(monkeypatch):
    return lambda name="scaled_sine": monkeypatch.delitem(registry._ops, name)
