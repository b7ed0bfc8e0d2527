"""What an op can declare, and the errors for declaring it wrongly."""

import pytest
import tilelang.language as T
import torch
from helpers import logged_trials, python, served_by, tune, workload_of, write_manifest
from torch.testing import assert_close
from toy_ops import row_sums, scale_kernel, scaled_sine

import autotune
from autotune import Template
from autotune.definition.calling import call_by_name, with_facts


def test_dynamic_sizes_scratch_zeroed_outputs_and_optional_tensors(tmp_path, cache):
    rows = [{"x_shape": [10, 6], "halved": True}, {"x_shape": [10, 6], "bias_shape": [10]}]
    results = tune(write_manifest(tmp_path, "row_sums", *rows, imports=["toy_ops.py"]))
    assert [(result.status, result.trials_run, result.failures) for result in results] == [("tuned", 2, {})] * 2
    built = set(cache.glob("binaries/*"))
    for count in (1, 10, 333):
        x, bias = torch.randn(count, 6), torch.randn(count)
        outputs, served = served_by(lambda x=x, bias=bias: (row_sums(x, halved=True), row_sums(x, bias)))
        assert served == {"exact": 2}
        reference = row_sums.definition.reference
        assert_close(outputs, (reference(x, halved=True), reference(x, bias)), rtol=1e-4, atol=1e-3)
    assert set(cache.glob("binaries/*")) == built
    with pytest.raises(autotune.ArgumentError, match="rows is both 3 and 4"):
        row_sums(torch.randn(3, 6), torch.randn(4))


def test_what_is_and_is_not_part_of_a_key():
    x = torch.randn(8, 16)
    assert workload_of(scaled_sine, x, 1.0).key == workload_of(scaled_sine, x.clone(), 5).key
    assert workload_of(row_sums, x).key == workload_of(row_sums, x[:3], halved=0).key
    variants = [x, x[:4], x.half(), x.t().contiguous().t(), torch.randn(129)[1:].view(8, 16)]
    assert len({workload_of(scaled_sine, each).key for each in variants}) == len(variants)
    assert workload_of(scaled_sine, x[:1]).key == workload_of(scaled_sine, x[:1].as_strided((1, 16), (99, 1))).key
    usual = workload_of(row_sums, x).key
    torch.use_deterministic_algorithms(True)
    try:
        assert workload_of(row_sums, x).key != usual
    finally:
        torch.use_deterministic_algorithms(False)


def test_tf32_is_part_of_a_key_only_with_float32():
    def keys():
        tensors = (torch.ones(2, 2, dtype=dtype) for dtype in (torch.float32, torch.float16))
        return [workload_of(autotune.ops.mm, each, each).key for each in tensors]

    single, half = keys()
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert [key in (single, half) for key in keys()] == [False, True]


def test_a_key_never_changes():
    """Stored winners are found by it."""
    assert workload_of(scaled_sine, torch.zeros(8, 16)).key == "247ac45dc67bc319b9a35c70"


def test_a_users_op_has_a_gradient_in_eager_and_compiled_code(device):
    x = torch.randn(8, 16, device=device, requires_grad=True)
    for function in (
        scaled_sine,
        torch.compile(lambda x, factor: scaled_sine(x, factor), fullgraph=True, backend="aot_eager"),
    ):
        y, served = served_by(lambda function=function: function(x, 3.0))
        assert served == {"default": 1}
        assert_close([y, *torch.autograd.grad(y.sum(), x)], [3 * x.sin(), 3 * x.cos()])


@pytest.mark.parametrize("view", [lambda buffer: buffer, lambda buffer: T.Tensor((4,), "float32", buffer.data)])
def test_buffers_that_tilelang_has_renamed_alike_stay_apart(view):
    def kernel(x):
        @T.prim_func
        def main(x: T.Tensor((4,), "float32"), out0: T.Tensor((4,), "float32"), out1: T.Tensor((4,), "float32")):
            with T.Kernel(1):
                for i in T.serial(4):
                    for target, factor in ((view(out0), 2), (view(out1), 3)):
                        target[i] = x[i] * factor

        return main

    @autotune.op(Template(kernel, space={}))
    def multiples(x) -> tuple[torch.Tensor, torch.Tensor]:
        return 2 * x, 3 * x

    x = torch.randn(4)
    assert_close(multiples(x), (2 * x, 3 * x))


def test_a_value_of_the_wrong_type_is_named():
    scaled_sine(torch.randn(8, 16))
    with pytest.raises(autotune.ArgumentError, match="factor must be float, not 'big'"):
        scaled_sine(torch.randn(8, 16), "big")


def test_a_workload_with_no_valid_config_is_unsupported():
    with pytest.raises(autotune.UnsupportedError, match="no config is valid"):
        scaled_sine(torch.randn(7))


def test_an_op_can_leave_its_misses_to_torch(cache):
    op = define(scalars=["factor"], torch_if_untuned=lambda x, device: x.ndim == 2 and device.kind == "cpu")
    flat, square = torch.ones(64), torch.ones(8, 8)
    assert autotune.explain(op, square).source == "default"
    with autotune.configure(allow_torch=True):
        assert [autotune.explain(op, x).source for x in (flat, square)] == ["default", "torch"]
    with autotune.configure(allow_torch=True, on_miss="default"):
        assert autotune.explain(op, square).source == "default"


def define(*templates, **options):
    def example(x, factor: float = 2.0):
        return x.sin() * factor

    return autotune.op(*templates or [Template(scale_kernel, space={"block": [8], "laps": [1]})], **options)(example)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: define(scale_kernel), "needs a template"),
        (lambda: define(scalars=["facter"]), "scalars names 'facter'; did you mean 'factor'"),
        (lambda: define(mutates=["y"]), "mutates names 'y'"),
        (lambda: define(modes=["tf23"]), "did you mean 'tf32'"),
        (lambda: define(Template(scale_kernel, zeroed=["result"])), "zeroed names 'result'"),
        (lambda: define(Template(scale_kernel, device="gpu")), "'cuda' or 'cpu'"),
        (lambda: define(Template(scale_kernel), Template(scale_kernel)), "share a name"),
        (lambda: define(Template(scale_kernel, space={"block": 8}))(torch.ones(8)), "block needs a list of values"),
        (lambda: define(Template(scale_kernel, space={"block": [8]}))(torch.ones(8)), "asks for 'laps'"),
        (
            lambda: define(Template(scale_kernel, space={"block": [8], "laps": [1], "lap": [1]}))(torch.ones(8)),
            "no knob 'lap'",
        ),
        (lambda: define(Template(lambda x: None, name="nothing", space={}))(torch.ones(8)), "must return a prim_func"),
        (lambda: define(Template("toy_ops:missing", space={}))(torch.ones(8)), "cannot find 'missing'"),
        (lambda: define()(torch.ones(8, dtype=torch.float16)), "declares x as"),
    ],
)
def test_a_wrong_declaration_names_its_cause(make, message):
    with pytest.raises(autotune.DefinitionError, match=message):
        make()


def test_an_op_in_a_script_is_tuned_without_running_the_script_again(tmp_path, cache):
    script = tmp_path / "train.py"
    script.write_text(
        "import json, pathlib, sys, torch, autotune\n"
        "from toy_ops import scale_kernel\n"
        "@autotune.op(autotune.Template(scale_kernel, space={'block': [8], 'laps': [1]}), scalars='factor')\n"
        "def in_script(x, factor=2.0):\n"
        "    return x.sin() * factor\n"
        f"print('ran', file=open({str(tmp_path / 'runs')!r}, 'a'))\n"
        "in_script(torch.ones(16))\n"
        "print(json.dumps(autotune.stats()))\n"
    )
    stats = python(script, AUTOTUNE_CACHE_DIR=str(cache), AUTOTUNE_ON_MISS="tune", AUTOTUNE_ALLOW_TORCH="0")
    assert (stats["exact"], len(logged_trials(cache))) == (1, 1)
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_a_space_file_need_not_cover_every_device(tmp_path):
    (path := tmp_path / "space.yaml").write_text("cpu: {tiled: {block: [8]}}")
    template = autotune.Template(lambda block: None, space=path, name="tiled")
    assert template.fixed_knobs() == template.fixed_knobs("cpu") == {"block": [8]}


def test_a_rule_with_its_facts_gets_what_a_call_by_name_would_give_it():
    facts, knobs = {"x": 1, "device": 2}, {"block": 3, "laps": 4}
    for rule in (lambda x, block, other=5, laps=6: (x, block, other, laps), lambda x, *more, **rest: (x, more, rest)):
        assert with_facts(rule, facts)(knobs) == call_by_name(rule, facts | knobs)
    with pytest.raises(autotune.DefinitionError, match="asks for 'rows', but only these exist: x, device, block, laps"):
        with_facts(lambda x, rows: True, facts)(knobs)
