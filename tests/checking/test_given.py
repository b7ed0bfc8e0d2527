import os
import pickle

import pytest
import torch
from helpers import workload_of
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import ops
from autotune.checking import cases
from autotune.checking import given as given_tensors
from autotune.checking.given import Snapshot
from autotune.checking.tensors import copies
from autotune.core.workload import TensorSpec
from autotune.runtime.calls import routed

CPU = torch.device("cpu")
sizes = st.tuples(st.integers(1, 4), st.integers(1, 4))
views = st.tuples(sizes, st.tuples(st.integers(0, 9), st.integers(0, 3)), st.integers(0, 40))


def snapshot_of(input, other, alpha=1):
    workload = workload_of(ops.add, input, other, alpha=alpha)
    return workload, Snapshot(workload, {"input": input, "other": other})


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(views, views, st.sampled_from([torch.bfloat16, torch.float64, torch.int8]))
def test_a_worker_gets_the_same_values_layouts_and_overlaps(first, second, dtype):
    memory = torch.arange(100).to(dtype)
    own = {"input": memory.as_strided(*first), "other": memory.as_strided(first[0], *second[1:])}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(given_tensors, "_CHUNK_BYTES", 16)
        workload, snapshot = snapshot_of(**own)
    assert snapshot.digest == snapshot_of(**own)[1].digest
    recipe = cases.recipes(ops.add.definition, workload, None, pickle.loads(pickle.dumps(snapshot)))[0]
    values = cases.make_values(ops.add.definition, recipe, CPU)
    for name, tensor in own.items():
        assert torch.equal(values[name], tensor)
        assert TensorSpec.of(values[name], values[name].data_ptr()) == workload.tensors[name]

    made = copies(workload.present, values, CPU, poison=0xFF)
    own["input"].fill_(-1), made["input"].tensor.fill_(-1)
    assert torch.equal(made["other"].tensor, own["other"])
    assert made["other"].holds(values["other"], [made["input"]])
    made["other"].tensor.fill_(-2)
    assert made["other"].holds(values["other"], [made["input"]]) == bool((own["other"] == -1).all())
    assert not made["other"].overrun()


def test_values_aliasing_and_scalars_all_tell_calls_apart():
    x, y = torch.ones(8), torch.ones(8)
    calls = [(x, y), (x, x), (x, y, 2), (x, y.index_fill(0, torch.tensor(7), 2))]
    assert len({snapshot_of(*call)[1].digest for call in calls}) == len(calls)
    assert snapshot_of(y, x)[1].digest == snapshot_of(x, y)[1].digest


def test_a_snapshot_is_in_no_folder_and_travels_without_its_values():
    before = set(os.listdir("/proc/self/fd"))
    _, snapshot = snapshot_of(torch.ones(4096), torch.ones(4096))
    assert os.readlink(snapshot._file.path).startswith("/memfd:")
    assert len(pickle.dumps(snapshot)) < 1000
    snapshot.close()
    assert set(os.listdir("/proc/self/fd")) <= before


def test_routes_are_followed_and_nothing_is_run():
    x, out = torch.randn(3, 8, 8), torch.zeros(3, 8, 8)
    op, arguments = routed(ops.conv2d.definition, [x, torch.randn(3, 3, 1, 1)], {})
    assert (op.name, arguments[0].shape) == ("conv2d", (1, 3, 8, 8))
    op, arguments = routed(ops.add.definition, [x, 2], {"out": out})
    assert op is not ops.add.definition
    assert arguments[0] is x
    assert not out.any()
