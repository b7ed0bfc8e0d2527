"""What serves a call, and what a damaged or unwritable cache does to it."""

import json
import shutil
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import python, served_by, tune, winner_files, write_manifest
from stored_winners import changed
from torch.testing import assert_close

import autotune
from autotune import ops
from autotune.store import winners

ROW = {"x_shape": [4, 8, 32], "training": True}
CALL = """
    import json, sys, warnings, torch, autotune
    from autotune import ops
    x, (mean, variance, weight, bias) = torch.randn(4, 8, 32), (torch.rand(8) for _ in range(4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            y = ops.batch_norm(x, mean, variance, weight, bias, training=True)
    torch.testing.assert_close(y, torch.nn.functional.batch_norm(x, None, None, weight, bias, True))
    heavy = [name for name in ("tilelang", "optuna", "pydantic", "autotune.commands") if name in sys.modules]
    print(json.dumps({"stats": autotune.stats(), "heavy": heavy, "warnings": [str(each.message) for each in caught]}))
"""


@pytest.fixture(scope="module")
def tuned_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    (result,) = tune(write_manifest(folder, "batch_norm", ROW), cache_dir=folder / "cache", trials=3)
    assert result.status == "tuned"
    return folder / "cache"


@pytest.fixture
def tuned(tuned_once, cache):
    """A copy of the tuned cache, and the winner's file in it."""
    shutil.copytree(tuned_once, cache)
    return winner_files(cache)[0]


def edit(path, **changes):
    path.write_text(json.dumps(changed(json.loads(path.read_text()), **changes)))


def arguments(shape=(4, 8, 32)):
    return torch.randn(shape), *(torch.rand(shape[1]) for _ in range(4)), True


def call(shape=(4, 8, 32)):
    """The source of a call, which must be right and must be what `explain` foretold."""
    x, mean, variance, weight, bias, training = given = arguments(shape)
    foretold = autotune.explain(ops.batch_norm, *given)
    y, served = served_by(lambda: ops.batch_norm(*given))
    assert_close(y, F.batch_norm(x, mean, variance, weight, bias, training))
    assert served == {foretold.source: 1}
    return foretold


def test_a_new_process_runs_the_winner_with_no_compiler_and_no_tuner(tuned, cache):
    outcome = python(
        CALL, AUTOTUNE_CACHE_DIR=str(cache), AUTOTUNE_ALLOW_TORCH="0", AUTOTUNE_ON_MISS="error", PATH="", CXX=""
    )
    assert outcome == {"stats": {"exact": 2, "nearest": 0, "default": 0, "torch": 0}, "heavy": [], "warnings": []}


def test_a_warm_call_opens_no_file(tuned):
    assert call().config == json.loads(tuned.read_text())["config"]
    given, opened, watching = arguments(), [], [True]
    sys.addaudithook(
        lambda event, details: watching and event in ("open", "os.scandir", "os.listdir") and opened.append(details)
    )
    _, served = served_by(lambda: ops.batch_norm(*given))
    watching.clear()
    assert (served, opened) == ({"exact": 1}, [])


@pytest.mark.quick
def test_the_miss_policies(tuned):
    other = (6, 8, 32)
    nearest = call(other)
    assert (nearest.source, nearest.config) == ("nearest", json.loads(tuned.read_text())["config"])
    with autotune.configure(on_miss="default"):
        assert call(other).source == "default"
    with autotune.configure(on_miss="torch", allow_torch=True):
        assert (call(other).source, call().source) == ("torch", "exact")
    with autotune.configure(on_miss="torch"), pytest.raises(autotune.UnsupportedError, match="allow_torch is False"):
        ops.batch_norm(*arguments(other))
    with autotune.configure(on_miss="error"), pytest.raises(autotune.NotTunedError, match=r"float32\[6, 8, 32\]"):
        ops.batch_norm(*arguments(other))
    assert call(other).source == "nearest"


def test_a_nearest_config_that_is_invalid_here_gives_way_to_the_default(tuned):
    edit(tuned, config={"strategy": "channel", "block": 128, "persistent": True, "parallel": False})
    assert autotune.explain(ops.batch_norm, *arguments((4, 8, 64))).source == "nearest"
    assert autotune.explain(ops.batch_norm, *arguments((4, 8, 20))).source == "default"


def test_torch_serves_where_it_measured_faster_if_it_may(tuned):
    edit(tuned, torch_us=0.001)
    assert call().source == "exact"
    with autotune.configure(allow_torch=True):
        assert "PyTorch measured 0.00 µs" in call().reason


def test_torch_and_a_kernel_can_share_running_statistics_before_one_backward(tuned):
    x, mean, variance, weight, bias, _ = arguments((6, 8, 32))
    with autotune.configure(on_miss="torch", allow_torch=True):
        edit(tuned, torch_us=1e9)
        loss, served = served_by(
            lambda: sum(
                ops.batch_norm(each, mean, variance, weight, bias.requires_grad_(), True).sum() for each in (x, x[:4])
            )
        )
        loss.backward()
    assert served == {"torch": 1, "exact": 1}
    assert_close(bias.grad, torch.full((8,), 10 * 32.0))


@pytest.mark.parametrize(
    "change", [{"program": "0"}, {"versions": {"tilelang": "0.0.1"}}], ids=["template", "tilelang"]
)
def test_a_stale_winner_is_only_a_hint(tuned, change):
    edit(tuned, **change)
    choice = call()
    assert choice.source == "nearest"
    assert "only a hint" in choice.reason


def test_a_winner_that_passed_a_looser_tolerance_is_only_a_hint(tuned):
    edit(tuned, tolerances={name: [1, 1, 0] for name in json.loads(tuned.read_text())["tolerances"]})
    choice = autotune.explain(ops.batch_norm, *arguments())
    assert choice.source == "nearest"
    assert "looser tolerance" in choice.reason


def test_the_shipped_cache_comes_after_the_users(tuned, cache, tmp_path, monkeypatch):
    shutil.copytree(cache / "winners", tmp_path / "shipped")
    monkeypatch.setattr(winners, "shipped_folder", lambda: tmp_path / "shipped")
    edit(tuned, tuned_at="the user's day")
    assert "the user's day" in autotune.explain(ops.batch_norm, *arguments()).reason
    tuned.unlink()
    assert call().source == "exact"


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "foreign": lambda path: path.write_text('{"name": "some other program"}'),
    "binary": lambda path: path.write_bytes(bytes(range(256))),
    "newer": lambda path: edit(path, format=2),
    "mistyped": lambda path: edit(path, config=[1, 2]),
    "misplaced": lambda path: edit(path, workload={"op": "batch_norm"}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_winner_is_a_miss_with_one_warning(tuned, damage):
    DAMAGE[damage](tuned)
    with pytest.warns(autotune.AutotuneWarning, match=tuned.name) as caught:
        assert [call().source, call().source] == ["default", "default"]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("pattern", "damage"), [("*.so", "truncated"), ("*.so", "binary"), ("*.json", "truncated"), ("*.json", "misplaced")]
)
def test_a_damaged_binary_is_built_again_with_one_warning(tuned, cache, pattern, damage):
    for path in cache.glob(f"binaries/{pattern}"):
        DAMAGE[damage](path)
    with pytest.warns(autotune.AutotuneWarning, match="binaries") as caught:
        assert call().source == "exact"
    assert len(caught) == 1


def test_a_cache_folder_that_cannot_be_written_does_not_break_a_call(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    with (
        autotune.configure(cache_dir=tmp_path / "file" / "cache"),
        pytest.warns(autotune.AutotuneWarning, match="cannot write"),
    ):
        assert call().source == "default"


def test_a_full_disk_does_not_break_a_call_or_leave_a_part_of_a_file(cache, monkeypatch):
    def write_half(path, content):
        with open(path, "wb") as file:
            if not path.is_relative_to(cache):
                return file.write(content)
            file.write(content[:100])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", write_half)
    with pytest.warns(autotune.AutotuneWarning, match="No space left"):
        assert call().source == "default"
    assert list(cache.glob("binaries/*")) == []


def test_with_no_compiler_torch_serves_with_one_warning_or_it_is_an_error(cache, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(autotune.UnsupportedError, match=r"apt install g\+\+"):
        ops.batch_norm(*arguments())
    with autotune.configure(allow_torch=True), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [call().source, call((6, 8, 32)).source] == ["torch", "torch"]
    assert len(caught) == 1


def test_tuning_on_a_miss_leaves_the_callers_tensors_alone(device, cache):
    x, mean, variance = torch.randn(3, 4, device=device), torch.zeros(4, device=device), torch.ones(4, device=device)
    original = x.clone()
    y, served = served_by(lambda: ops.BatchNormFwdOp(training=True, tune=True)(x, mean, variance))
    assert served == {"exact": 1}
    assert len(winner_files(cache)) == 1
    assert torch.equal(x, original)
    assert_close([y, mean], [F.batch_norm(x, None, None, training=True), 0.1 * x.mean(0)], rtol=1e-4, atol=1e-4)


def test_bad_settings_are_refused():
    with pytest.raises(autotune.ArgumentError, match="did you mean 'nearest'"):
        autotune.configure(on_miss="nearst")
    with pytest.raises(autotune.ArgumentError, match="True or False"):
        autotune.configure(allow_torch="no")
    with pytest.raises(autotune.ArgumentError, match="not an op"):
        autotune.explain(F.batch_norm)
