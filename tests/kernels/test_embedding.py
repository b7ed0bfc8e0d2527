"""The embedding ops at their edges. Most tests share one table's kernels, which serve any number of indices."""

import re

import pytest
import torch
import torch.nn.functional as F
from autotune_kernels.embedding.backward_ops import embedding_backward
from conformance import Call, check_all
from helpers import H100, ROOT, entries, python, request_for, served_by, workload_of
from torch.testing import assert_close

import autotune
from autotune import ops
from autotune.backends.building import Built, build
from autotune.backends.lowering import lower
from autotune.checking.cases import make_values, recipes
from autotune.commands.cache.binary_files import binaries_in
from autotune.core.device import choose

ROWS, DIM, PADDING = 23, 12, 2
MODES = ("sum", "mean", "max")


def table(device="cpu"):
    return torch.randn(ROWS, DIM, device=device, requires_grad=True)


def bag_call(weight, input, offsets, mode, **options):
    input, offsets = (torch.as_tensor(each, dtype=torch.int64, device=weight.device) for each in (input, offsets))
    close = {"rtol": 1e-4, "atol": 1e-4}
    options = {"mode": mode, "padding_idx": PADDING, **options}
    return Call(ops.embedding_bag, F.embedding_bag, (input, weight, offsets), options, close, close)


def pooled(input, offsets, weight=None, mode="sum", **options):
    call = bag_call(table() if weight is None else weight, input, offsets, mode, **options)
    return ops.embedding_bag(*call.arguments, **call.options)


def test_empty_padded_repeated_and_long_bags(device):
    long = torch.randint(ROWS, (5000,))  # enough for several threads, and for rows that are summed in pieces
    batches = [
        ([4, 4, 7, 4, PADDING, PADDING, 0, ROWS - 1], [0, 0, 4, 6, 6, 8, 8]),
        ([PADDING], [0]),
        ([], [0, 0]),
        (long, range(0, 5000, 7)),
        (long[:700], [0]),
    ]
    below_zero = (-1 - table(device).detach().abs()).requires_grad_()
    check_all([bag_call(below_zero, *batch, mode) for batch in batches for mode in MODES], device)


@pytest.mark.parametrize("mode", MODES)
def test_ties_and_values_that_are_not_finite(device, mode):
    weight = torch.randint(3, (ROWS, DIM), device=device).float()
    weight[0], weight[PADDING] = torch.nan, torch.nan  # neither is in any bag
    weight[5, :4], weight[6, 2:6] = torch.inf, -torch.inf
    bag_call(weight.requires_grad_(), [1, 3, 4, PADDING, 5, 7, 6, 6, 9, 8, 9], [0, 4, 7, 8], mode).check()


@pytest.mark.parametrize("dim", [4, 64, 260])  # teams of one thread, of half a warp, and several for a row
def test_every_one_of_a_few_lookups_is_added_to_its_row(device, dim):
    weight, calls = torch.randn(ROWS, dim, device=device, requires_grad=True), []
    close = {"rtol": 1e-4, "atol": 1e-4}
    for count in (1, 33, 64, 65, 255):
        for input in (torch.randint(ROWS, (count,), device=device), torch.full((count,), ROWS - 1, device=device)):
            calls.append(Call(ops.embedding, F.embedding, (input, weight), {"padding_idx": PADDING}, close, close))
            calls.append(bag_call(weight, input, [0, count // 2], "mean"))
    check_all(calls, device)


def test_no_bags(device):
    weight = table(device)
    assert pooled([], [], weight).shape == pooled([], [0], weight, include_last_offset=True).shape == (0, DIM)
    out = ops.embedding(torch.zeros(3, 0, dtype=torch.int64, device=device), weight)
    assert out.shape == (3, 0, DIM)
    assert not torch.autograd.grad(out.sum(), weight)[0].any()


def test_indices_past_the_last_offset_and_nested_input(device):
    weight, input = table(device), torch.tensor([1, 3, 3, 5, ROWS + 5, -1], device=device)
    offsets, options = torch.tensor([0, 3, 4], device=device), {"mode": "sum", "include_last_offset": True}

    def trimmed(input, *arguments, **options):
        return F.embedding_bag(input[:4], *arguments, **options)

    check_all([Call(ops.embedding_bag, trimmed, (input, weight, offsets), options)], device)
    nested = torch.nested.nested_tensor_from_jagged(input[:4], offsets)
    assert_close(ops.embedding_bag(nested, weight, mode="sum"), F.embedding_bag(nested, weight, mode="sum"))


def test_a_sparse_gradient_has_pytorchs_entries(device):
    input, weight = torch.tensor([4, PADDING, 4, 9], device=device), table(device)
    options = {"padding_idx": PADDING, "sparse": True}
    calls = [
        Call(ops.embedding, F.embedding, (input, weight), options),
        bag_call(weight, input, [0, 3], "sum", **options),
    ]
    check_all(calls, device)
    for call in calls:
        (gradient,) = call.run(call.ours)[1]
        assert gradient._indices().tolist() == [[4, 4, 9]]


@pytest.mark.parametrize("index", [-1, ROWS, 2**32 + 1, -(2**63)])
def test_an_index_out_of_range_raises_on_a_cpu(index):
    indices = torch.tensor([1, index, 3])
    with pytest.raises(IndexError, match="out of range"):
        ops.embedding(indices, table())
    with pytest.raises(RuntimeError, match="out of range"):
        pooled(indices, [0, 2])
    with pytest.raises(IndexError, match="out of range"):
        embedding_backward(torch.ones(3, DIM), indices, ROWS)
    assert pooled([1], [0]).shape == (1, DIM)  # the next call starts afresh


@pytest.mark.parametrize("offsets", [[1], [0, 4], [0, 2, 1], [0, -1], [0, 2**32 + 1], [-(2**40), 0]])
def test_bad_offsets_raise_on_a_cpu(offsets):
    with pytest.raises(autotune.ArgumentError, match="offsets must start at 0"):
        pooled([1, 3, 5], offsets)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call",
    [
        "ops.embedding(indices(1, 23), weight)",
        "embedding_backward(weight[:3], indices(1, 2**32 + 1, 3), 23)",
        "ops.embedding_bag(indices(1, -1), weight, indices(0), mode='sum', padding_idx=2)",
        "ops.embedding_bag(indices(1, 3), weight, indices(0, 2**32 + 1), mode='sum', padding_idx=2)",
    ],
)
def test_bad_indices_and_offsets_are_a_device_assertion(call, shared_cache):
    code = f"""
        import json, os, torch
        from autotune import ops
        from autotune_kernels.embedding.backward_ops import embedding_backward
        weight, message = torch.randn({ROWS}, {DIM}, device="cuda"), ""
        indices = lambda *values: torch.tensor(values, device="cuda")
        try:
            {call}
            torch.cuda.synchronize()
        except RuntimeError as error:
            message = str(error)
        print(json.dumps(message), flush=True)
        os._exit(0)  # the context is lost, so nothing can be unloaded
    """
    assert "assert" in python(code, AUTOTUNE_CACHE_DIR=str(shared_cache), AUTOTUNE_ALLOW_TORCH="0").lower()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": torch.zeros(3)}, "input must be int32 or int64"),
        ({"weight": torch.zeros(ROWS)}, "weight must be 2-D"),
        ({"weight": torch.zeros(0, DIM)}, "the table has no rows"),
        ({"offsets": None}, "offsets has to be a 1D tensor"),
        ({"input": torch.zeros(3, 2, dtype=torch.int64)}, "offsets has to be None"),
        ({"input": torch.zeros(3, 2, 1, dtype=torch.int64)}, "1D or 2D"),
        ({"mode": "median"}, "one of sum, mean or max"),
        ({"mode": "max", "sparse": True}, "does not support sparse"),
        ({"padding_idx": ROWS}, "padding_idx must be within"),
        ({"per_sample_weights": torch.ones(3)}, "only supported for mode='sum'"),
        ({"per_sample_weights": torch.ones(3).half(), "mode": "sum"}, r"per_sample_weights must be float32\[3\]"),
        ({"per_sample_weights": torch.ones(4), "mode": "sum"}, "length is both 3 and 4"),
        ({"offsets": torch.tensor(0)}, "at least one dimension"),
    ],
)
def test_what_pytorch_rejects_is_rejected(changes, message):
    arguments = {"input": torch.tensor([0, 1, 2]), "weight": table(), "offsets": torch.tensor([0]), **changes}
    with pytest.raises(autotune.ArgumentError, match=message):
        ops.embedding_bag(**arguments)
    with pytest.raises((ValueError, RuntimeError, IndexError)):
        F.embedding_bag(**arguments)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("embedding", torch.float32, {"max_norm": 1.0}),
        ("embedding", torch.float64, {}),
        ("embedding_bag", torch.float32, {"max_norm": 1.0, "norm_type": 1.0}),
        ("embedding_bag", torch.float32, {"scale_grad_by_freq": True}),
    ],
)
def test_options_that_are_left_to_pytorch(name, dtype, options):
    input, weight = torch.randint(ROWS, (4, 5)), table().detach().to(dtype)
    ours, theirs = (Call(None, None, (input, weight.clone().requires_grad_()), options) for _ in range(2))
    with pytest.raises(autotune.UnsupportedError, match="no cpu template covers"):
        ours.run(getattr(ops, name))
    with autotune.configure(allow_torch=True):
        result, sources = served_by(lambda: ours.run(getattr(ops, name)))
    assert sources == {"torch": 1}
    assert_close((result, ours.arguments), (theirs.run(getattr(F, name)), theirs.arguments))


@pytest.mark.huge
def test_a_table_past_two_to_the_31_elements(device):
    """On a CPU its pages stay untouched, so it takes no memory, and the kernel of its dense gradient is only built."""
    rows, dim = 2**24 + 3, 128
    weight = torch.empty(rows, dim, dtype=torch.float16, device=device)
    input = torch.tensor([[rows - 1, 0], [2**24, rows - 1]], dtype=torch.int32, device=device)
    weight[input.flatten()] = torch.randint(9, (4, dim), device=device).half()
    assert torch.equal(ops.embedding(input, weight), weight[input])
    assert torch.equal(ops.embedding_bag(input, weight, mode="sum"), weight[input].sum(1))
    arguments = (weight.new_ones(4, dim), input, rows)
    if device == "cuda":
        gradient = embedding_backward(*arguments)
        assert gradient[[0, 2**24, rows - 1]].tolist() == [[1] * dim, [1] * dim, [2] * dim]
        assert gradient.sum(1).count_nonzero() == 3
    else:
        op, workload, cpu = embedding_backward.definition, workload_of(embedding_backward, *arguments), choose("cpu")
        (built,) = build([request_for(op, workload, op.default_config(workload, cpu), cpu).program])
        assert isinstance(built, Built), built.error


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
def test_deterministic_gradients(device):
    input, gradient = torch.randint(ROWS, (20_000,), device=device), torch.randn(20_000, DIM, device=device)
    first, *others = (embedding_backward(gradient, input, ROWS) for _ in range(5))
    assert all(torch.equal(first, other) for other in others)
    assert_close(
        first, gradient.new_zeros(ROWS, DIM).double().index_add(0, input, gradient.double()).float(), rtol=0, atol=1e-3
    )
    workload = workload_of(embedding_backward, gradient, input, ROWS)
    assert {config["strategy"] for config in embedding_backward.definition.space(workload, H100)} == {"radix"}


def test_a_second_derivative(device):
    input, weight = torch.tensor([4, 1, 4, 9], device=device), table(device)

    def second(embedding):
        (gradient,) = torch.autograd.grad(embedding(input, weight).pow(3).sum(), weight, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), weight)

    assert_close(second(ops.embedding), second(F.embedding), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_under_torch_compile(device, mode):
    call = bag_call(table(device), [4, 4, 7, PADDING, 9], [0, 0, 3], mode)
    compiled = torch.compile(
        lambda *given: ops.embedding_bag(*given, **call.options), backend="aot_eager", fullgraph=True
    )
    result, sources = served_by(lambda: call.run(lambda *given, **_: compiled(*given)))
    assert sources == {"default": 2}
    assert_close(result, call.run(F.embedding_bag))


def test_the_tuner_gets_valid_and_varied_indices():
    (entry,) = [
        each for each in entries(ROOT / "manifests/conformance/embedding.yaml") if each.op.name == "qat_embedding_bag"
    ]
    cases = {
        recipe.name: make_values(entry.op, recipe, torch.device("cpu"))
        for recipe in recipes(entry.op, entry.workload, None)
    }
    for values in cases.values():
        assert 0 <= values["input"].min() <= values["input"].max() < len(values["weight"])
        assert values["offsets"][[0, -1]].tolist() == [0, len(values["input"])]
        assert values["offsets"].diff().min() >= 0
    assert cases["skewed"]["input"].bincount().max() > 2 * cases["uniform"]["input"].bincount().max()
    assert cases["ragged"]["offsets"].diff().max() > 2 * cases["uniform"]["offsets"].diff().max()


def test_the_cost_counts_the_rows_that_are_looked_up():
    forward, backward = entries(ROOT / "manifests/embedding.yaml")[:2]
    lookups, row = 8192 * 32, 128 * 4
    assert forward.op.traffic(forward.workload)[:2] == (lookups * (row + 8) + 8192 * row, lookups * 128)
    assert backward.op.traffic(backward.workload)[0] == (1_000_000 + 8192) * row + lookups * 16


@pytest.mark.nvcc
def test_a_row_of_one_vector_lowers_for_cuda():
    op, workload = ops.embedding.definition, workload_of(ops.embedding, torch.tensor([0]), torch.ones(3, 4))
    assert (
        len(lower(request_for(op, workload, op.default_config(workload, H100), H100).program).device_module.functions)
        == 1
    )


def test_cpu_kernels_can_use_several_threads(shared_cache):
    """TileLang only warns when it keeps a grid on one thread."""
    check_all([bag_call(table(), [1, 3], [0], mode) for mode in MODES], "cpu")
    sources = [each.binary.source for each in binaries_in(shared_cache)]
    ours = [text for text in sources if re.search(r"int32_t (qat_)?embedding_(?!backward)\w+_kernel\(", text)]
    assert len(ours) >= 2 * len(MODES)
    assert all("omp parallel" in text for text in ours)


def test_untuned_embeddings_that_would_lose(cache):
    indices, table = torch.zeros(4, 3, dtype=torch.int64), torch.zeros(10, 8)
    with autotune.configure(allow_torch=True):
        assert autotune.explain(ops.embedding, indices, table).source == "torch"
        assert autotune.explain(ops.embedding_bag, indices, table).source == "default"
        assert autotune.explain(ops.embedding_bag, indices, table, sparse=True).source == "torch"
        assert autotune.explain(ops.embedding_bag, indices, table.half()).source == "torch"
    assert autotune.explain(ops.embedding, indices, table).source == "default"
