import pytest
import torch
from given_ops import push
from helpers import entries, workload_of
from toy_ops import row_sums, scaled_sine

import autotune
from autotune.checking.given import Snapshot
from autotune.commands.record import tensor_saving

pytestmark = pytest.mark.quick


def files(folder):
    return sorted(folder.glob("**/*.safetensors"))


def test_no_value_is_kept_unless_that_is_asked_for(tmp_path):
    with autotune.record(tmp_path / "model.yaml"):
        scaled_sine(torch.randn(8))
    assert [path.name for path in tmp_path.iterdir()] == ["model.yaml"]
    assert entries(tmp_path / "model.yaml")[0].tensors is None


def test_each_row_names_its_first_calls_tensors_as_they_were_before_it(tmp_path):
    x, stack, top = torch.randn(7, 4), torch.arange(12.0), torch.tensor([2], dtype=torch.int32)
    calls = [(push, stack, top, stack[:4]), (scaled_sine, x, 0.25), (row_sums, x)]
    expected = {
        op.__name__: Snapshot(workload_of(op, *given), dict(zip(op.definition.names, given, strict=False))).digest
        for op, *given in calls
    }
    with autotune.record(tmp_path / "model.yaml", tensors=True):
        for op, *given in [*calls, (push, stack, top, stack[:4]), (scaled_sine, x + 1, 3.0), (row_sums, x[:6])]:
            op(*given)
    rows = entries(tmp_path / "model.yaml")
    assert {row.op.name: row.tensors.digest for row in rows} == expected
    assert [row.calls for row in rows] == [2, 2, 2]
    assert files(tmp_path) == sorted(row.tensors.path for row in rows)
    assert rows[0].tensors.path.parent.stat().st_mode & 0o077 == 0


def test_ranks_leave_one_file_for_a_row(tmp_path):
    with autotune.record(tmp_path / "model.yaml", tensors=True), autotune.record(tmp_path / "model.yaml", tensors=True):
        scaled_sine(torch.randn(8))
    (row,) = entries(tmp_path / "model.yaml")
    assert (row.calls, files(tmp_path), len(list(tmp_path.glob("*.tensors/*")))) == (2, [row.tensors.path], 1)


def test_a_full_disk_costs_only_the_tensors(tmp_path, monkeypatch):
    def fill_the_disk(path, *arguments):
        path.write_bytes(b"a part")
        raise OSError("No space left on device")

    monkeypatch.setattr(tensor_saving, "write_tensors", fill_the_disk)
    with pytest.warns(match="tensors of scaled_sine are not kept"), autotune.record(tmp_path / "m.yaml", tensors=True):
        scaled_sine(torch.randn(8))
    assert [row.tensors for row in entries(tmp_path / "m.yaml")] == [None]
    assert [path.name for path in tmp_path.iterdir()] == ["m.yaml"]
