import json
import signal
import sys
import warnings
from types import SimpleNamespace

import pytest
from helpers import ROOT

from autotune.cli import main
from autotune.definition import registry

pytestmark = pytest.mark.quick

MANIFEST = ROOT / "manifests" / "batch_norm.yaml"


@pytest.fixture
def cli(monkeypatch, capsys):
    """The command, in this process: a new one would spend seconds on importing PyTorch."""
    monkeypatch.setattr(registry, "_ops", {})  # a new process would have no user's ops either
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["autotune", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(returncode=stop.value.code, stdout=stdout, stderr=stderr)

    return run


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--device", "tpu"], "unknown device 'tpu'"),
        (["--device", "cuda:63"], "no device cuda:63"),
        (["--trials", "0"], "trials must be a whole number of at least 1"),
        (["--sampler", "tpee"], "did you mean 'tpe'"),
        (["--op", "batchnorm"], "did you mean 'batch_norm'"),
        (["--export-studies", MANIFEST], "is not an SQLite file"),
        (["-k", "nothing-like-it"], "no workload"),
    ],
)
def test_bad_flags_exit_2(cli, flags, cause):
    done = cli("tune", MANIFEST, *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_a_bad_manifest_exits_2_before_any_tuning(cli, tmp_path, cache):
    path = tmp_path / "bad.yaml"
    path.write_text("batch_norm:\n  workloads:\n    - {x_shape: [8, 4]}\n    - {x_shape: [8, 4], dtypes: [flaot16]}\n")
    done = cli("tune", path, "--cache-dir", cache)
    assert (done.returncode, done.stderr) == (2, f"{path}:4: unknown dtype 'flaot16'; did you mean 'float16'?\n")
    assert not cache.exists()


def test_a_dry_run_selects_and_writes_nothing(cli, cache):
    flags = [
        "--op",
        "BatchNormFwdOp",
        "--tag",
        "cpu",
        "--tag",
        "speed",
        "-k",
        "x112x",
        "--device",
        "cpu",
        "--threads",
        "3",
    ]
    document = json.loads(cli("tune", MANIFEST, "--dry-run", "--json", "--cache-dir", cache, *flags).stdout)
    assert [(each["id"], each["status"], each["reason"]) for each in document["workloads"]] == [
        ("128x64x112x112-float16", "skipped", "its row is for cuda only"),
        ("5x64x112x112-float32", "planned", None),
    ]
    assert document["device"]["units"] == 3
    assert not cache.exists()


@pytest.mark.parametrize("count", [2, 201])
def test_a_table_of_any_length_is_aligned_and_shows_labels_as_text(cli, tmp_path, count):
    row = {"x_shape": ["N", 4], "training": True, "sweep": {"N": list(range(2, count + 2))}, "label": "[red]\x1b[0m"}
    (tmp_path / "a.json").write_text(json.dumps({"batch_norm": {"workloads": [row]}}))
    (tmp_path / "b.yaml").write_text("unheard_of: {workloads: []}")
    done = cli("tune", tmp_path / "a.json", tmp_path / "b.yaml", "--dry-run", "--skip-unknown", "--device", "cpu")
    lines = [line for line in done.stdout.splitlines() if r"[red]\x1b[0m-float32-N-" in line]
    assert (done.returncode, len(lines), len({line.index("planned") for line in lines})) == (0, count, 1)


def test_a_broken_search_space_file_is_bad_input(cli, tmp_path):
    (tmp_path / "space.txt").write_text("cpu:\n  kernel:\n    block: []\n")
    (tmp_path / "spaced.py").write_text(
        "import autotune, pathlib\ndef kernel(): pass\n"
        "@autotune.op(autotune.Template(kernel, space=pathlib.Path(__file__).with_name('space.txt')))\n"
        "def spaced(x): return x\n"
    )
    (tmp_path / "m.yaml").write_text("imports: spaced.py\nspaced: {workloads: {x_shape: 4}}")
    done = cli("tune", tmp_path, "--dry-run", "--device", "cpu")
    assert (done.returncode, done.stdout) == (2, "")
    assert "space.txt:3: the knob block has no values" in done.stderr


def test_ops_lists_arguments_and_spaces(cli):
    listing = cli("ops").stdout
    assert "batch_norm(input, running_mean, running_var, weight=None" in listing
    assert "cuda channel  block: 0, 4096" in listing
