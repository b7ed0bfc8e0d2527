import pytest
import torch
from helpers import entries, tune, workload_of, write_manifest
from safetensors.torch import save_file

from autotune import ManifestError, ops
from autotune.checking.given import Snapshot
from autotune.manifest.rows import as_row
from autotune.manifest.tensor_files import write_tensors

ROW = {"input_shape": [4, 8], "other_shape": [8], "label": "mine", "tensors": "mine.safetensors"}


def write_call(folder, **values):
    workload = workload_of(ops.add, **values)
    write_tensors(folder / "mine.safetensors", workload, values)
    return workload, as_row(workload) | {"tensors": "mine.safetensors"}


def test_a_file_holds_what_a_call_sees_and_stands_for_that_call(tmp_path):
    memory = torch.randn(100_000)
    values = {"input": memory[1:].as_strided((4, 8), (20_000, 1)), "other": memory[3:11].expand(4, 8)}
    workload, row = write_call(tmp_path, **values)
    (entry,) = entries(write_manifest(tmp_path, "add", row))
    assert entry.tensors.aliases == [{"input": 4, "other": 12}]
    assert entry.tensors.digest == Snapshot(workload, values).digest
    assert (tmp_path / "mine.safetensors").stat().st_size < 1000

    with pytest.raises(ManifestError, match=r"has input as .* in memory that it shares, and the row has"):
        tune(write_manifest(tmp_path, "add", row | {"input_strides": [8, 1]}))
    write_call(tmp_path, input=memory[:8], other=memory[8:16])
    with pytest.raises(ManifestError, match="has changed during this run"):
        entry.tensors.read("input")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "does not exist"),
        (b"not safetensors", "cannot be read as safetensors"),
        ({"input": torch.ones(4, 8)}, "has no other, but only input"),
        ({"input": torch.ones(4, 8), "other": torch.ones(4)}, r"has other as float32\[4\], and the row has float32\[8"),
        ({"input": torch.ones(4, 8).half(), "other": torch.ones(8)}, "has input as float16"),
    ],
)
def test_a_missing_or_mismatched_file_is_an_error_that_names_its_row(tmp_path, cache, content, problem):
    if isinstance(content, bytes):
        (tmp_path / "mine.safetensors").write_bytes(content)
    elif content:
        save_file(content, tmp_path / "mine.safetensors")
    manifest = write_manifest(tmp_path, "add", ROW, {"input_shape": [3], "other_shape": [3], "label": "other"})
    with pytest.raises(ManifestError, match=rf"manifest.yaml:\d+: add mine-float32: .*mine.safetensors, {problem}"):
        tune(manifest)
    assert not cache.exists()
    assert [each.status for each in tune(manifest, match="other", dry_run=True)] == ["planned"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"inputs": "awkward"}, "give tensors or inputs"), ({"direction": "backward"}, "those of a forward call")],
)
def test_keys_that_do_not_go_with_tensors(tmp_path, keys, message):
    with pytest.raises(ManifestError, match=message):
        entries(write_manifest(tmp_path, "add", ROW | keys))
