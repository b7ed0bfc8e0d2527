import os
import threading

import pytest
import torch
import yaml
from helpers import SUPPORT, entries, served_by, workload_of
from toy_ops import scaled_sine

import autotune
from autotune import ops
from autotune.core.environment import RECORDINGS
from autotune.definition import registry
from autotune.manifest.imports import import_ops

pytestmark = pytest.mark.quick


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.yaml"


def normalise(*shape):
    return ops.batch_norm(torch.randn(shape), None, None, training=True)


def calls_by_shape(path):
    return {entry.workload["input"].shape: entry.calls for entry in entries(path)}


def test_forward_and_backward_are_counted_in_short_rows_and_nothing_is_built(output, cache):
    x = torch.randn(2, 4, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    arguments = (x, *[torch.ones(4) for _ in range(4)])
    with autotune.record(output):
        for _ in range(3):
            y = ops.batch_norm(*arguments, training=True)
            y.backward(torch.ones_like(y))
    torch.testing.assert_close(y, torch.nn.functional.batch_norm(*arguments, training=True))
    common = {"training": True, "dtypes": ["float32"], "memory_format": "channels_last", "devices": ["cpu"], "calls": 3}
    assert yaml.safe_load(output.read_text()) == {
        "batch_norm": {"workloads": [{"input_shape": [2, 4, 3, 3], **common}]},
        "batch_norm_backward": {"workloads": [{"x_shape": [2, 4, 3, 3], **common}]},
    }
    assert entries(output)[0].workload.key == workload_of(ops.batch_norm, *arguments, training=True).key
    assert not cache.exists()


@pytest.mark.parametrize(
    "reference",
    [lambda x: (x + 0).flatten().view_as(x), lambda x: x.view_as(x), lambda x: x],
    ids=["a view of a temporary", "a view of its argument", "its argument"],
)
@pytest.mark.filterwarnings("ignore:same is left out")
def test_a_recorded_result_can_be_overwritten_as_a_kernels_can(reference, output):
    same = autotune.op(*scaled_sine.definition.templates, name="same", backward=lambda grad_out: {"x": grad_out})
    x = torch.tensor([[-1.0, 2.0]], requires_grad=True)
    with autotune.record(output):
        same(reference)(x).relu_().sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([[-1, 2]], [[0, 1]])


def test_a_plan_from_before_does_not_hide_a_call_and_none_outlives_the_recording(output):
    with autotune.configure(on_miss="torch", allow_torch=True):
        normalise(4, 2)
        with autotune.record(output):
            normalise(4, 2)
    assert calls_by_shape(output) == {(4, 2): 1}
    with autotune.configure(on_miss="error"):
        with autotune.record(output):
            assert served_by(lambda: normalise(4, 3))[1] == {"torch": 1}
        with pytest.raises(autotune.NotTunedError):
            normalise(4, 3)
    assert RECORDINGS not in os.environ


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
def test_the_manifest_is_written_however_the_block_ends(output, error):
    with pytest.raises(error), autotune.record(output):  # noqa: PT012
        normalise(4, 2)
        raise error
    assert calls_by_shape(output) == {(4, 2): 1}


def test_threads_lose_no_call_and_recordings_nest(output, tmp_path):
    threads = [threading.Thread(target=lambda: [normalise(4, 2) for _ in range(200)]) for _ in range(4)]
    with autotune.record(output):
        normalise(4, 2)
        with autotune.record(tmp_path / "inner.yaml"):
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        normalise(4, 2)
    assert (calls_by_shape(output), calls_by_shape(tmp_path / "inner.yaml")) == ({(4, 2): 802}, {(4, 2): 800})


def test_a_compiled_function_counts_its_runs_and_not_its_tracing(output):
    compiled = torch.compile(lambda x: ops.batch_norm(x, None, None, training=True), fullgraph=True, backend="eager")
    with autotune.record(output):
        for _ in range(3):
            compiled(torch.randn(4, 2))
    assert calls_by_shape(output) == {(4, 2): 3}


def test_a_range_of_sizes_is_one_row_at_its_commonest_size_with_its_file_beside_it(output):
    import_ops("toy_ops.py", SUPPORT)
    with autotune.record(output):
        for rows in (6, 7, 7, 5):
            registry.find("row_sums").function(torch.ones(rows, 8), halved=True)
    assert yaml.safe_load(output.read_text()) == {
        "imports": [os.path.relpath(SUPPORT / "toy_ops.py", output.parent)],
        "row_sums": {
            "workloads": [{"x_shape": [7, 8], "halved": True, "dtypes": ["float32"], "devices": ["cpu"], "calls": 4}]
        },
    }


def test_an_earlier_file_is_kept_and_a_run_with_no_op_leaves_it_alone(output, capsys):
    output.write_text("# mine\n")
    with pytest.warns(autotune.AutotuneWarning, match=r"no op .* autotune\.patch") as caught, autotune.record(output):
        pass
    assert (output.read_text(), caught[0].filename) == ("# mine\n", __file__)
    for channels in (2, 3, 3):
        with autotune.record(output):
            normalise(4, channels)
    assert "kept as model.yaml.1" in capsys.readouterr().err
    assert sorted(path.name for path in output.parent.iterdir()) == ["model.yaml", "model.yaml.1", "model.yaml.2"]
    assert output.with_name("model.yaml.1").read_text() == "# mine\n"
    assert (calls_by_shape(output.with_name("model.yaml.2")), calls_by_shape(output)) == ({(4, 2): 1}, {(4, 3): 1})


def test_ranks_that_take_turns_add_up(output, monkeypatch):
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        with autotune.record(output):
            normalise(4, 2), normalise(4, 3 + rank)
    assert calls_by_shape(output) == {(4, 2): 2, (4, 3): 1, (4, 4): 1}


@pytest.mark.parametrize(
    ("name", "cause"),
    [(".", "it is not a file"), ("train.py", "is not a manifest"), ("train.py/a.yaml", "not a folder")],
)
def test_a_bad_output_is_refused_before_the_block_runs(tmp_path, name, cause):
    (tmp_path / "train.py").write_text("train()")
    with pytest.raises(autotune.ArgumentError, match=cause), autotune.record(tmp_path / name):
        pytest.fail("the block ran")


def test_a_manifest_that_cannot_be_written_is_printed(tmp_path, capsys):
    with pytest.raises(autotune.AutotuneError, match="cannot write"), autotune.record(tmp_path / "out" / "a.yaml"):  # noqa: PT012
        normalise(4, 2)
        (tmp_path / "out").write_text("a file took the folder's place")
    assert "input_shape: [4, 2]" in capsys.readouterr().err
