"""`--ray`, against real clusters on this machine and the CPU back end."""

import json
import os
import shutil
import socket
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import torch
import yaml
from helpers import SUPPORT, cli, command, entries, logged_trials, python, tune, wait_until, winner_files
from safetensors.torch import save_file

import autotune
from autotune.cluster.code import Code
from autotune.cluster.tasks import card_index

CONFIGS = 3
CALL = """
    import json, sys, torch, autotune
    sys.path.append(sys.argv[1])
    from shop.definition import triple
    torch.set_num_threads(1)
    for size in (64, 96, 128):
        x = torch.randn(size)
        assert torch.equal(triple(x), 3 * x)
    print(json.dumps(autotune.stats()))
"""


def project(folder, *sizes):
    shutil.copytree(SUPPORT / "cluster_project", folder / "project", dirs_exist_ok=True)
    document = {"imports": ["shop.definition"], "triple": {"workloads": [{"x_shape": [size]} for size in sizes]}}
    (manifest := folder / "project" / "manifest.yaml").write_text(yaml.safe_dump(document))
    return manifest


def drive(cluster, manifest, cache, *flags):
    arguments = command("tune", manifest, "--ray", cluster.address, "--cache-dir", cache, "--json", *flags)
    environment = os.environ | cluster.environment
    return subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finished(driver, status=0):
    output, errors = driver.communicate(timeout=400)
    assert (driver.returncode, "Traceback" in errors) == (status, False), errors
    return output and json.loads(output)["workloads"], errors


def reached(gate):
    return Path(f"{gate}.reached").exists()


def test_a_lost_node_and_a_killed_driver_cost_no_trial_and_the_winners_deploy(cluster, tmp_path, cache):
    (gate := cluster.add("doomed")).touch()
    driver = drive(cluster, project(tmp_path, 64, 96), cache)
    wait_until(lambda: reached(gate) or driver.poll() is not None)
    imported = Path(Path(f"{gate}.reached").read_text())
    cluster.ask("kill", name="doomed")
    results, errors = finished(driver)
    assert imported.is_relative_to(gate.parent)  # the copy that travelled, and not the driver's file
    assert [(each["status"], each["trials_run"]) for each in results] == [("tuned", CONFIGS)] * 2
    assert ("was lost" in errors, "[2/2] triple" in errors) == (True, True)

    (gate := cluster.folder / "head" / "gate").touch()
    Path(f"{gate}.reached").unlink()
    driver = drive(cluster, manifest := project(tmp_path, 64, 96, 128), cache)
    wait_until(lambda: (reached(gate) and len(logged_trials(cache)) == 3 * CONFIGS) or driver.poll() is not None)
    driver.kill()
    driver.communicate()
    gate.unlink()
    results, _ = finished(drive(cluster, manifest, cache))
    assert [(each["status"], each["trials_run"]) for each in results] == [("cached", 0), ("cached", 0), ("tuned", 0)]
    assert Counter(trial["config"]["block"] for trial in logged_trials(cache)) == {8: 3, 16: 3, 32: 3}
    assert list(cluster.folder.glob("*/unused-cache")) == []

    archive, deployed = tmp_path / "tuned.tar.gz", tmp_path / "deployed"
    assert cli("cache", "export", archive, "--cache-dir", cache).returncode == 0
    assert cli("cache", "import", archive, "--binaries", "--cache-dir", deployed).returncode == 0
    settings = {"AUTOTUNE_CACHE_DIR": str(deployed), "AUTOTUNE_ALLOW_TORCH": "0", "PATH": "", "CXX": ""}
    assert python(CALL, manifest.parent, **settings) == {"exact": 3, "nearest": 0, "default": 0, "torch": 0}


def test_unsuitable_nodes_are_refused_by_name_and_cause(cluster, tmp_path, cache):
    manifest = project(tmp_path, 64)
    _, errors = finished(drive(cluster, manifest, cache, "--device", "cuda"), status=2)
    assert "none of the Ray cluster's 1 node(s) offers a GPU" in errors

    (tmp_path / "tilelang-0.0.1.dist-info").mkdir()
    (tmp_path / "tilelang-0.0.1.dist-info" / "METADATA").write_text("Name: tilelang\nVersion: 0.0.1\n")
    cluster.add("old", num_gpus=1, PYTHONPATH=str(tmp_path))
    cluster.add("edited", PASSES="2")
    storage = "--storage=postgresql://me:hunter2@127.0.0.1/db"  # a dry run does not open it
    results, errors = finished(drive(cluster, manifest, cache, "--device", "cpu", "--dry-run", storage))
    assert any(line.count(storage.replace("hunter2", "***")) for line in cluster.ask("command_lines"))
    assert [each["status"] for each in results] == ["planned"]
    assert errors.count("is refused: it has TileLang 0.0.1, and the driver 0.1") == 1
    assert errors.count("is refused: the template tiled of triple differs from the driver's") == 1

    _, errors = finished(drive(cluster, manifest, cache), status=2)  # by default the cards, of which none is left
    assert "no node of the Ray cluster can tune" in errors
    assert winner_files(cache) == []


def test_a_local_cluster_from_python_under_a_time_limit(tmp_path, cache):
    code = """
        import json, os, sys, autotune
        before = dict(os.environ)
        results = autotune.tune(sys.argv[1], ray="local", device="cpu", threads=1, trials=2, time_limit=600)
        changed = [name for name in ("HOME", "RAY_AUTH_TOKEN") if os.environ.get(name) != before.get(name)]
        print(json.dumps([[each.status, each.trials_run, each.device[-3:]] for each in results] + changed))
    """
    save_file({"input": torch.randn(4096)}, tmp_path / "input.safetensors")
    (tmp_path / "m.yaml").write_text("sigmoid: {workloads: [{input_shape: [4096], tensors: input.safetensors}]}")
    assert python(code, tmp_path / "m.yaml", AUTOTUNE_CACHE_DIR=str(cache)) == [["tuned", 2, "-1t"]]
    assert tune(tmp_path / "m.yaml", threads=1, trials=2)[0].status == "cached"


def test_an_address_where_nothing_listens_is_an_error_at_once(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = cli("tune", project(tmp_path, 64), "--ray", f"127.0.0.1:{unused.getsockname()[1]}")
    assert (done.returncode, "no Ray cluster answers at 127.0.0.1" in done.stderr) == (2, True)
    with pytest.raises(autotune.ArgumentError, match="takes HOST:PORT, auto or local"):
        tune(project(tmp_path, 64), ray="6379")


@pytest.mark.quick
def test_only_the_files_that_an_op_reaches_travel(tmp_path):
    manifest = project(tmp_path, 64)
    (manifest.parent / "private.py").write_text("KEY = 1")
    files = Code.of(entry.op for entry in entries(manifest)).files
    names = {"factors.py", "shop/__init__.py", "shop/definition.py", "shop/kernel.py", "shop/space.yaml"}
    assert {path.relative_to(manifest.parent).as_posix() for path in files} == names


@pytest.mark.quick
@pytest.mark.parametrize(
    ("assigned", "visible", "index"), [("3", None, 3), ("6", "4, 6", 1), ("GPU-b", "GPU-b,GPU-a", 0)]
)
def test_a_task_finds_its_card_among_the_visible_ones(assigned, visible, index):
    assert card_index(assigned, visible) == index
