import json

import pytest
from helpers import ROOT, cli

MANIFEST = ROOT / "manifests" / "batch_norm.yaml"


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
def test_bad_flags_exit_2(flags, cause):
    done = cli("tune", MANIFEST, *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_a_bad_manifest_exits_2_before_any_tuning(tmp_path, cache):
    path = tmp_path / "bad.yaml"
    path.write_text("batch_norm:\n  workloads:\n    - {x_shape: [8, 4]}\n    - {x_shape: [8, 4], dtypes: [flaot16]}\n")
    done = cli("tune", path, "--cache-dir", cache)
    assert (done.returncode, done.stderr) == (2, f"{path}:4: unknown dtype 'flaot16'; did you mean 'float16'?\n")
    assert not cache.exists()


def test_a_dry_run_selects_and_writes_nothing(cache):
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


def test_ops_lists_arguments_and_spaces():
    listing = cli("ops").stdout
    assert "batch_norm(input, running_mean, running_var, weight=None" in listing
    assert "cuda channel  block: 0, 4096" in listing
