import pytest
import torch
from helpers import entries, workload_of
from hypothesis import given, settings
from hypothesis import strategies as st

import autotune
from autotune import ops
from autotune.commands.record.document import Document
from autotune.manifest.shortening import shortest_row

pytestmark = pytest.mark.quick


def read_back(folder, op, workload):
    row = shortest_row(op, workload)
    (folder / "short.yaml").write_text(Document(rows={op.name: [row]}).text("#"))
    (entry,) = entries(folder / "short.yaml")
    assert (entry.workload.key, entry.workload.scalars) == (workload.key, workload.scalars)
    return row


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    shape=st.lists(st.integers(1, 3), min_size=1, max_size=4).map(lambda sizes: [2, *sizes]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
    affine=st.booleans(),
    training=st.booleans(),
    data=st.data(),
)
def test_a_short_row_gives_back_the_same_key(tmp_path_factory, shape, dtype, affine, training, data):
    def tensor():
        dense = torch.empty_permuted(shape, data.draw(st.permutations(range(len(shape)))))
        strides = data.draw(st.sampled_from([dense.stride(), [0] * len(shape)]))
        return torch.empty(500, dtype=dtype).as_strided(shape, strides, data.draw(st.integers(0, 2)))

    vector = torch.empty(shape[1])
    weight = vector.to(data.draw(st.sampled_from([dtype, torch.float32]))) if affine else None
    for function, arguments in (
        (ops.batch_norm, (tensor(), vector, vector, weight, weight, training, 0.01)),
        (ops.batch_norm_backward, (tensor(), tensor(), weight, vector, vector, training)),
    ):
        read_back(tmp_path_factory.getbasetemp(), function.definition, workload_of(function, *arguments))


def test_arguments_that_look_like_a_rows_own_keys_survive(tmp_path):
    @autotune.op(autotune.Template("unused:kernel"))
    def awkward(
        inputs: torch.Tensor,
        normalized_shape: int,
        direction: str,
        label: str,
        memory_format: str,
        dtype: torch.dtype,
        steps: tuple = (),
        limit: float = 0.0,
    ) -> torch.Tensor:
        return inputs

    values = (-1, "no", "1e5", "channels_last", torch.float16, ((1, 2), torch.int8), float("inf"))
    row = read_back(tmp_path, awkward.definition, workload_of(awkward, torch.empty(2, 3, 4, 5), *values))
    assert row["inputs_shape"] == [2, 3, 4, 5]


def test_an_op_whose_rows_change_the_call_is_named(tmp_path):
    @autotune.op(autotune.Template("unused:kernel"), rows=lambda row: [{**row, "x_shape": (1,)}])
    def stubborn(x: torch.Tensor) -> torch.Tensor:
        return x

    with pytest.raises(autotune.DefinitionError, match="its `rows` callback"):
        shortest_row(stubborn.definition, workload_of(stubborn, torch.empty(2)))
