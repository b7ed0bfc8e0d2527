"""Calls whose sizes vary move to kernels that take them at run time, with a winner for each range."""

import copy
import json
import random
import re
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import tilelang.language as T
import torch
import torch.nn.functional as F
import yaml
from autotune_kernels.pointwise.definition import sum_to_shape
from autotune_kernels.pointwise.reduction import Reduction
from conformance import any_layout, check_requests
from helpers import A100, H100, ROOT, entries, request_for, served_by, tune, workload_of, write_manifest
from torch import Tensor, nn
from torch.testing import assert_close

import autotune
from autotune import TensorSpec, ops
from autotune.checking.cases import at_other_sizes
from autotune.core.device import choose
from autotune.manifest.rows import workloads_of
from autotune.runtime import settings
from autotune.runtime.selection import _untuned


class Attention(nn.Module):
    """Its four linear layers are alike, and so are one distinct layer."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        return self.out(F.scaled_dot_product_attention(self.query(x), self.key(x), self.value(x), is_causal=True))


def step(model, x):
    model.zero_grad()
    (out := model(x := x.clone().requires_grad_())).sum().backward()
    return out, x.grad, *(each.grad for each in model.parameters())


def test_a_patched_model_builds_few_kernels_for_many_lengths(device, cache):
    theirs = Attention().to(device)
    autotune.patch(ours := copy.deepcopy(theirs))
    for length in (300, 7, *range(500, 0, -29), 2, 1):
        x = torch.randn(3, length, 32, device=device)
        results, served = served_by(lambda x=x: step(ours, x))
        assert served == {"default": 16}
        assert_close(results, step(theirs, x), rtol=1e-3, atol=2e-3)
    built = Counter(json.loads(path.read_text())["op"] for path in cache.glob("binaries/*.json"))
    assert built["linear"] <= 12
    assert built["mm"] + built["sum_to_shape"] <= 12


@pytest.mark.parametrize(
    ("card", "inner", "outer", "more"),
    [
        (H100, 768, 3072, {"dtypes": "bfloat16"}),
        (H100, 768, 30522, {"dtypes": "float16"}),
        (H100, 3072, 768, {"tf32": True}),
        (H100, 256, 256, {"tf32": False}),
        (A100, 4096, 4096, {"dtypes": "float16"}),
    ],
)
def test_the_ranges_of_a_linear_layers_backward_pass_take_six_kernels(card, inner, outer, more, cache, monkeypatch):
    """The first two sizes take the other six. Some of these shapes are near those of shipped winners."""
    monkeypatch.delenv("AUTOTUNE_SHIPPED_WINNERS", raising=False)
    kernels, active = set(), replace(settings.current(), allow_torch=False)
    for rows in (2**power - 1 for power in range(2, 15)):
        for function, row in [
            (ops.mm, {"m": rows, "k": outer, "n": inner, "trans_b": False} | more),
            (ops.mm, {"m": outer, "k": rows, "n": inner, "trans_a": True, "trans_b": False} | more),
            (sum_to_shape, {"input_shape": [rows, outer], "shape": [outer], "dtypes": more.get("dtypes", "float32")}),
        ]:
            (workload,) = workloads_of(op := function.definition, row | {"varies": True})
            config = next(_untuned(op, workload, card, active, "nearest", "")).config
            assert op.accepts(config, workload, card)
            kernels.add((workload.for_any_size().key, str(config)))
    assert len(kernels) <= 6


@pytest.mark.parametrize("op", ["linear", "rotary_embedding"])
def test_a_gradient_that_attention_stores_by_columns_needs_no_kernel_for_each_length(op, tmp_path):
    with autotune.record(path := tmp_path / "calls.yaml"):
        for length in range(3, 100, 7):
            x, weight = torch.randn(1, length, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
            angles = [torch.randn(length, 8)] * 2
            out = ops.linear(x, weight, weight[0]) if op == "linear" else ops.rotary_embedding(x, *angles)
            out.backward(torch.randn(1, 8, length).mT)
    assert {each.workload.varies for each in entries(path)} == {True}


def recorded(tmp_path, lengths):
    autotune.patch(model := Attention())
    with autotune.record(path := tmp_path / "calls.yaml"):
        for length in lengths:
            step(model, torch.randn(2, length, 32))
    return path, {op: entry["workloads"] for op, entry in yaml.safe_load(path.read_text()).items()}


def test_a_recording_has_one_row_for_all_lengths_and_one_for_a_length_that_is_called_much(tmp_path):
    path, rows = recorded(tmp_path, [*[64] * 10, *range(2, 513, 30)])
    sweeps = {op: [row["sweep"] for row in own if "sweep" in row] for op, own in rows.items()}
    assert sweeps == {
        "linear": [{"rows": "4..1024"}],
        "mm": [{"depth": "4..1024"}, {"rows": "4..1024"}],
        "sum_to_shape": [{"rows": "4..1024"}],
    }
    assert [(row["input_shape"], row["calls"]) for row in rows["linear"]] == [(["rows", 32], 72), ([2, 64, 32], 40)]
    listed = {entry.workload.key for entry in entries(path)}
    for length in (2, 3, 77, 512):
        call = workload_of(ops.linear, torch.empty(2, length, 32), torch.empty(32, 32), torch.empty(32))
        assert ops.linear.definition.varied(call).key in listed


def test_a_recording_of_a_few_sizes_keeps_them_fixed(tmp_path):
    path, _ = recorded(tmp_path, [64, 20, 128, 9])
    assert not any(entry.workload.varies for entry in entries(path))


def tripling(x, mark):
    @T.prim_func
    def main(x: T.Tensor(x.shape, "float32"), out: T.Tensor(x.shape, "float32")):
        with T.Kernel(1, threads=1):
            for row, column in T.grid(x.shape[0], x.shape[1]):
                out[row, column] = x[row, column] * (3 - mark) + x[row, column] * mark

    return main


@autotune.op(autotune.Template(tripling, space={"mark": [0, 1, 2]}, device="cpu"), varies={"x": {0: "rows"}})
def varying_triple(x: Tensor) -> Tensor:
    return x * 3


def test_a_fixed_winner_serves_first_and_then_that_of_the_range(cache, tmp_path):
    def tuned(mark, row):
        path = write_manifest(tmp_path, "varying_triple", row, space={"mark": [mark]})
        assert [each.status for each in tune(path)] == ["tuned"]

    tuned(1, {"x_shape": [20, 4], "varies": True})
    tuned(2, {"x_shape": [24, 4]})
    built = set(cache.glob("binaries/*.json"))
    for rows, source, mark in [(17, "exact", 1), (32, "exact", 1), (24, "exact", 2), (33, "nearest", 1)]:
        x = torch.randn(rows, 4)
        choice = autotune.explain(varying_triple, x)
        assert (choice.source, choice.config, "for rows from" in choice.reason) == (source, {"mark": mark}, rows != 24)
        if source == "exact":
            assert served_by(lambda x=x: assert_close(varying_triple(x), 3 * x))[1] == {"exact": 1}
    assert set(cache.glob("binaries/*.json")) == built


def test_a_range_is_checked_at_its_ends_and_at_an_odd_size():
    (workload,) = workloads_of(ops.mm.definition, {"m": 100, "n": 8, "k": 8, "varies": True})
    assert {each.dynamic_sizes["rows"] for each in at_other_sizes(ops.mm.definition, workload).values()} == {
        65,
        95,
        128,
    }


def test_one_row_gives_both_passes_for_each_range(tmp_path):
    row = "{input_shape: [4, N, 16], weight_shape: [8, 16], bias_shape: [8], direction: both, sweep: {N: 1..100}}"
    (path := tmp_path / "manifest.yaml").write_text(f"linear:\n  workloads:\n    - {row}\n")
    found = Counter((each.op.name, *each.workload.dynamic_sizes) for each in entries(path) if each.workload.varies)
    assert found == dict.fromkeys([("linear", "rows"), ("mm", "rows"), ("mm", "depth"), ("sum_to_shape", "rows")], 8)
    with pytest.raises(autotune.ManifestError, match="mm has no size that can vary"):
        entries(write_manifest(tmp_path, "mm", {"m": 8, "n": 8, "k": 8, "trans_a": True, "varies": True}))


def test_a_view_of_other_memory_is_refused():
    def halved(workload, x):
        return autotune.Workload(workload.op, {"x": TensorSpec((2, 4), "float32")}, dynamic={"x": {0: "rows"}})

    op = autotune.op(*varying_triple.definition.templates, name="halved", varies=halved)(varying_triple.__wrapped__)
    with pytest.raises(autotune.DefinitionError, match="a view of the same memory"):
        op(torch.ones(4, 4))


def test_the_views_of_a_varying_sum_of_tensors_give_the_same_result():
    rng, op, count = random.Random(0), ops.add.definition, 0
    for _ in range(300):
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 4))]
        shapes = [[size if rng.random() < 0.8 else 1 for size in shape][rng.choice([0, 0, 1]) :] for _ in "ab"]
        a, b = (any_layout(torch.randn(each), rng) for each in shapes)
        a = a.expand(shape) if rng.random() < 0.2 else a
        if varied := op.varied(call := workload_of(ops.add, a, b)):
            views = [
                x.as_strided(varied[name].shape, varied[name].element_strides)
                for name, x in [("input", a), ("other", b)]
            ]
            out = op.output_specs(call)["out"].empty("cpu")
            out.as_strided((out.numel(),), (1,)).copy_(torch.add(*views).flatten())
            assert torch.equal(out, a + b)
            count += 1
    assert count > 100


def test_a_flat_kernel_serves_any_shape_and_layout(device, cache, call_path):
    shapes = [(3, 5), (7,), (2, 9, 4, 3), (1031, 2), (2, 3, 7, 50)]
    for x in (torch.randn(shape, device=device) for shape in shapes):
        x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        assert_close(ops.relu(x), x.relu(), check_stride=True)
    assert len(list(cache.glob("binaries/*.json"))) == 3


def test_a_sum_whose_rows_vary_never_takes_them_as_vectors():
    """Where all the sums are of the same memory, its rows are neighbours. Whole vectors would drop the last few."""
    op, rng, count = sum_to_shape.definition, random.Random(0), 0
    for _ in range(200):
        shape = [rng.randint(2, 9), *(rng.randint(1, 3) for _ in range(rng.randint(1, 3)))]
        x = any_layout(torch.ones([rng.choice([1, size]) for size in shape]), rng).expand(shape)
        if varied := op.varied(workload_of(sum_to_shape, x, tuple(shape[1:]))):
            assert not Reduction.of(varied["input"], varied["shape"]).along, (shape, x.stride())
            count += 1
    assert count > 20


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["matmul", "pointwise", "batch_norm"])
def test_a_kernel_is_right_at_the_sizes_that_its_check_leaves_out(family, cache):
    card, rng, requests = choose("cuda"), random.Random(0), []
    for entry in entries(ROOT / "manifests" / "conformance" / f"{family}.yaml"):
        op, workload = entry.op, entry.workload
        if workload.varies:
            ((least, greatest),) = workload.ranges.values()
            sizes = {least + 1, greatest * 3 // 4, greatest - 1, rng.randint(least, greatest)}
            for config, size in product(op.default_configs(workload, card), sorted(sizes)):
                resized = op.workload_like(workload, op.facts(workload.resized(lambda *_, size=size: size)))
                requests.append(request_for(op, resized, config, card))
    assert requests
    for request in requests:  # one at a time, since those of a range share their binary
        check_requests([request], cache)


def test_sizes_that_outgrow_32_bit_indices_stay_fixed():
    def varied(function, **row):
        (workload,) = workloads_of(function.definition, row | {"dtypes": "float16"})
        return function.definition.varied(workload)

    assert varied(ops.relu, input_shape=[2**30])
    assert not varied(ops.relu, input_shape=[2**30 + 1])
    assert not varied(sum_to_shape, input_shape=[2**20 + 1, 1024], shape=[1024])
    large = varied(ops.mm, m=2**19 + 1, n=4096, k=64)
    serving = [[each.name for each in ops.mm.definition.serving(large, card)] for card in (A100, H100)]
    assert serving == [[], ["ring", "hopper"]]


@pytest.mark.parametrize("tf32", [False, True])
def test_a_varying_depth_needs_no_copy_whose_strides_would_vary(tf32):
    op, row = ops.mm.definition, {"m": 64, "k": 99, "n": 64, "trans_a": True, "trans_b": False, "tf32": tf32}
    (workload,) = workloads_of(op, row | {"varies": True})
    assert [each.name for each in op.serving(workload, H100)] == ["mma" if tf32 else "fma"]
    assert not op.varied(workload_of(ops.mm, torch.ones(1, 128)[:, ::2], torch.ones(64, 8)))


def accesses(op, row, config, card):
    """The kinds of loads and stores in a kernel's source."""
    from tilelang.engine.lower import device_codegen_without_compile

    from autotune.backends.lowering import lower

    (workload,) = workloads_of(op.definition, row)
    kernel = lower(request_for(op.definition, workload, config, card).program)
    with kernel.passes():
        source = device_codegen_without_compile(kernel.device_module, kernel.context).inspect_source()
    return set(re.findall(r"cp_async_gs\w*?(<\d+>)|(tma_load|tma_store)|(\*\(\w+\*\)\((?:out|partials))", source))


@pytest.mark.nvcc
@pytest.mark.parametrize(("strategy", "more"), [("mma", {}), ("hopper", {"persistent": True, "cluster": 1})])
def test_a_product_whose_rows_vary_keeps_its_wide_accesses(strategy, more):
    row = {"m": 1000, "k": 256, "n": 520, "input_shape": [520], "dtypes": "float16"}
    config = {"strategy": strategy, "rows": 64, "columns": 64, "depth": 32, "stages": 2, "threads": 128, "swizzle": 8}
    fixed, varying = (
        accesses(ops.addmm, row | {"varies": each}, config | more | {"splits": 2}, H100) for each in (False, True)
    )
    assert fixed == varying
    assert len(fixed) >= 3
