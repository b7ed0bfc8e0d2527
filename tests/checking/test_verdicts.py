"""The check is right both ways. PyTorch functions stand in for kernels, so that many can be tried."""

import json
from pathlib import Path

import pytest
import small_kernels
import tilelang
import torch
from helpers import tune
from small_kernels import doubling, mapped

import autotune
from autotune.checking import switches
from autotune.checking.cases import make_case, recipes
from autotune.checking.check import WrongResultError, check
from autotune.core.device import choose
from autotune.core.workload import TensorSpec
from autotune.manifest import imports
from autotune.workers.checker import Checker
from autotune.workers.task import Task

HALVES = ("float16", "bfloat16")


def defined(reference, specs, **options):
    op = autotune.op(autotune.Template(mapped), name="judged", **options)(reference).definition
    return op, op.workload({name: TensorSpec(*spec) for name, spec in zip(op.names, specs, strict=True)})


def failure(reference, kernel, *specs, device="cpu", **options):
    checker = Checker(Task.of(*defined(reference, specs, **options), choose(device), Path(), None, timeout=30))
    try:
        for case in checker.make_cases(checker.recipes):
            check(case, lambda _: lambda *values: (kernel(*values),), checker.tolerances, checker.device.torch, 0xFF)
    except WrongResultError as error:
        return str(error)
    return None


def dot(x, y):
    return (x * y).sum(1)


def in_parts(x, y):
    return (x.float() * y.float()).view(len(x), 4, -1).sum(2).to(x.dtype).float().sum(1).to(x.dtype)


def in_halves(x, y):
    total = torch.zeros_like(x[:, 0])
    for column in (x * y).unbind(1):
        total += column
    return total


MUTATIONS = {
    "dropped tail": lambda x, y: in_parts(x[:, :-8], y[:, :-8]),
    "missing term": lambda x, y: in_parts(x, y) - x[:, 5] * y[:, 5],
    "sum in half precision": in_halves,
    "index off by one": lambda x, y: in_parts(x, y.roll(1, 1)),
    "one wrong row": lambda x, y: torch.cat([in_parts(x, y)[:-1], in_parts(x, y)[:1]]),
    "a factor of 1.05": lambda x, y: 1.05 * in_parts(x, y),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("length", [512, 2048])
def test_a_split_sum_passes_and_none_of_its_mutations_does(dtype, length):
    specs = [((64, length), dtype)] * 2
    assert failure(dot, in_parts, *specs) is None
    assert [name for name, kernel in MUTATIONS.items() if failure(dot, kernel, *specs) is None] == []


def rounded(kernel, bits=10):
    """To so many bits after the point. TF32 keeps 10."""

    def nearest(x):
        fraction, exponent = x.frexp()
        return torch.ldexp((fraction * 2 ** (bits + 1)).round(), exponent - bits - 1)

    return lambda x, y: kernel(nearest(x), nearest(y))


def test_tf32_passes_where_its_terms_are_far_larger_than_the_typical_result():
    def among_zeros(kernel):
        return lambda x, y: torch.nn.functional.pad(kernel(x, y), (0, 2**15))

    def passes(kernel, tolerance=(4e-3, 0, 4e-3)):
        specs = [((256, 512), "float32")] * 2
        return failure(among_zeros(dot), among_zeros(kernel), *specs, modes=["tf32"], tolerance=tolerance) is None

    assert not passes(rounded(dot))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert passes(rounded(dot))
    assert not passes(rounded(dot), tolerance=1e-4)
    assert not passes(rounded(dot), tolerance=None)
    wrong = {name: rounded(kernel) for name, kernel in MUTATIONS.items()}
    wrong |= {"sum in half precision": lambda x, y: in_halves(x.half(), y.half()).float(), "bfloat16": rounded(dot, 7)}
    assert [name for name, kernel in wrong.items() if passes(kernel)] == []


def attention(q, k):
    return ((q @ k.T) / 24).softmax(1) @ k


def split_attention(q, k, keys=slice(None)):
    """As a split decode: each part's result and log-sum are stored in the tensors' dtype."""
    parts = k[keys].float().unflatten(0, (4, -1))
    scores = q.float() @ parts.mT / 24
    results, sums = (scores.softmax(2) @ parts).to(q.dtype), (scores.logsumexp(2) * 1.442695).to(q.dtype)
    return ((sums.float() / 1.442695).softmax(0)[..., None] * results).sum(0).to(q.dtype)


def test_a_split_attention_passes_only_by_calibration_and_only_if_it_is_right():
    specs = ((256, 576), "float16"), ((1024, 576), "float16")
    assert failure(attention, split_attention, *specs) is None
    assert failure(attention, split_attention, *specs, tolerance=(4e-3, 0, 4e-3)) is not None
    assert failure(attention, lambda q, k: split_attention(q, k, slice(-4)), *specs) is not None


def test_a_kernel_that_is_nearer_to_float64_than_pytorch_passes():
    def exact(x, y):
        return (x.double().sum(1) - y.double().sum(1)).half()

    specs = [((32, 2048), "float16")] * 2
    assert failure(lambda x, y: x.sum(1) - y.sum(1), exact, *specs) is None


def test_a_reference_that_draws_random_numbers_excuses_nothing():
    assert failure(lambda x: torch.dropout(x, 0.5, True), torch.clone, ((4096,), "float32")) is not None


def test_a_kernel_that_skips_a_rounding_which_the_reference_asks_for_fails():
    assert failure(lambda x: x.to(torch.float8_e4m3fn).to(x.dtype), torch.clone, ((4096,), "float16")) is not None


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_may_differ_at_ties_and_nowhere_else(dtype):
    def verdict(kernel):
        return failure(lambda x: x.to(dtype), kernel, ((8192,), "float32"))

    assert verdict(lambda x: x.half().to(dtype)) is None
    assert "too many for ties" in verdict(lambda x: (0.97 * x).to(dtype))
    assert "1 of 8192" in verdict(lambda x: torch.where(x == x.max(), x / 2, x).to(dtype))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64"])
def test_integers_that_are_data_fill_their_range(dtype):
    top = 8 * getattr(torch, dtype).itemsize - 4
    assert failure(lambda x: x >> top, lambda x: x >> top, ((256,), dtype)) is None
    assert "whole-range" in failure(lambda x: x >> top, lambda x: (x >> top) & 7, ((256,), dtype))


def test_an_index_stays_in_range_while_the_data_beside_it_do_not(device):
    def looked_up(table, packed, rows):
        return table[(packed >> 4).long()] + table[rows]

    specs = ((16,), "float32"), ((256,), "uint8"), ((256,), "int64")
    assert failure(looked_up, looked_up, *specs, device=device) is None
    assert "whole-range" in failure(looked_up, lambda a, b, c: looked_up(a, b & 127, c), *specs, device=device)


def test_an_index_reaches_the_end_of_what_it_indexes(device):
    specs = ((1000, 4), "float32"), ((64,), "int64")
    assert failure(lambda table, rows: table[rows], lambda table, rows: table[rows], *specs, device=device) is None
    assert failure(lambda table, rows: table[rows], lambda table, rows: table[rows % 512], *specs, device=device)


@pytest.mark.parametrize("reference", [lambda n: n.repeat_interleave(n)[:1], lambda n: n.abs().bincount()[:1]])
def test_integers_that_are_sizes_stay_small(reference):
    op, workload = defined(reference, [((8,), "int32")], outputs={"out": lambda n: TensorSpec((1,), "int64")})
    (recipe,) = [each for each in recipes(op, workload, None) if each.limits]
    assert 0 < make_case(op, recipe, torch.device("cpu")).values["n"].max() < 8


def test_each_op_is_checked_with_the_switches_of_its_own_file(tmp_path, cache, monkeypatch):
    before = switches.read()
    monkeypatch.setattr(imports, "_before_imports", {})
    for name, is_on in (("first", False), ("second", True), ("third", False)):
        (tmp_path / f"{name}.py").write_text(
            f"""
import torch, autotune
from small_kernels import mapped
{"" if is_on else "torch.backends.mkldnn.enabled = False"}

@autotune.op(autotune.Template(lambda x: mapped(x, lambda value: 2 * value)), outputs={{"out": lambda x: x}})
def {name}(x):
    return x * (2 if torch.backends.mkldnn.enabled is {is_on} else 3)
"""
        )
    rows = {name: {"workloads": [{"x_shape": [8]}]} for name in ("first", "second", "third")}
    (tmp_path / "m.yaml").write_text(json.dumps({"imports": [f"{name}.py" for name in rows], **rows}))
    try:
        assert [(each.status, each.reason) for each in tune(tmp_path / "m.yaml")] == [("tuned", None)] * 3
        assert switches.read() == before | {"mkldnn.enabled": False}
    finally:
        switches.write(before)


def existing(formula, **options):
    @tilelang.jit(out_idx=[-1])
    def kernel(block=4):
        return mapped(TensorSpec((8,), "float32"), formula, block)

    return tilelang.autotune(configs=[{"block": 4}], **options)(kernel)


def refuse(ours, theirs):
    raise AssertionError("not to my taste")


@pytest.mark.parametrize(
    ("factor", "options", "fault"),
    [
        (2.01, {}, "rtol and atol of 0.01 count as not given"),
        (2.01, {"rtol": 0.02}, None),
        (2.00005, {"rtol": 1e-6, "atol": 0}, "differs from the reference"),
        (2, {"ref_prog": lambda x: x + x}, None),
        (2, {"ref_prog": lambda x: 3 * x}, "differs from ref_prog"),
        (2, {"ref_prog": lambda x: x + x, "manual_check_prog": refuse}, "not to my taste"),
    ],
)
def test_an_existing_kernels_own_checks_are_honoured(factor, options, fault):
    op = doubling(existing(lambda value: value * factor, **options))
    if fault is None:
        assert op(torch.ones(8)).tolist() == pytest.approx([factor] * 8)
    else:
        with pytest.raises(autotune.UnsupportedError, match=fault):
            op(torch.ones(8))


def test_so_are_those_of_a_kernel_that_is_given_by_name(monkeypatch):
    monkeypatch.setattr(small_kernels, "named", existing(lambda value: value * 2.01, rtol=0.02), raising=False)
    assert doubling("small_kernels:named")(torch.ones(8)).tolist() == pytest.approx([2.01] * 8)


def test_an_existing_kernels_own_inputs_are_honoured():
    kernel = existing(
        lambda value: 2 * tilelang.language.max(value, 0), supply_prog=lambda params: [torch.rand(params[0].shape)]
    )
    assert doubling(kernel)(torch.ones(8)).tolist() == [2] * 8


def test_what_cannot_be_honoured_is_refused_by_name():
    with pytest.raises(autotune.DefinitionError, match="max_mismatched_ratio"):
        doubling(existing(lambda value: 2 * value, max_mismatched_ratio=0.5))(torch.ones(8))
    with pytest.raises(autotune.DefinitionError, match="ref_prog is honoured only"):
        doubling(lambda: existing(lambda value: 2 * value, ref_prog=lambda x: 2 * x))(torch.ones(8))
