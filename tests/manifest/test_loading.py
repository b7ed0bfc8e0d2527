import pytest
import torch
import yaml
from helpers import ROOT, entries, workload_of
from hypothesis import given, settings
from hypothesis import strategies as st

import autotune
from autotune import ops
from autotune.manifest.rows import as_row

pytestmark = pytest.mark.quick

HEAD = "batch_norm:\n  workloads:\n"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("\nbatchnorm:\n  workloads: []\n", 2, "unknown op 'batchnorm'; did you mean 'batch_norm'"),
        (
            HEAD + "    - x_shape: [8, 4]\n      trainig: true\n",
            4,
            "unknown key 'trainig' for batch_norm; did you mean 'training'",
        ),
        (
            HEAD + "    - label: a\n      x_shap: [8, 4]\n",
            4,
            "unknown key 'x_shap' for batch_norm; did you mean 'x_shape'",
        ),
        (
            HEAD + "    - x_shape: [8, 4]\n      dtypes: [flaot16]\n",
            4,
            "unknown dtype 'flaot16'; did you mean 'float16'",
        ),
        (HEAD + "    - {x_shape: [8, 4], dtypes: [int32]}\n", 3, "needs a floating-point input"),
        (HEAD + "    - {x_shape: [8, -4]}\n", 3, "x_shape must be a list of whole numbers"),
        (HEAD + "    - {x_shape: [8, 4.5]}\n", 3, "x_shape must be a list of whole numbers"),
        (HEAD + "    - {x_shape: [8]}\n", 3, r"shape \(N, C, ...\)"),
        (HEAD + "    - {x_shape: [1, 4], training: true}\n", 3, "more than 1 value per channel"),
        (HEAD + "    - {x_shape: [8, 4], weight_shape: [5]}\n", 3, "weight should contain 4 elements"),
        (HEAD + "    - {x_shape: [8, 4], training: maybe}\n", 3, "training must be bool"),
        (HEAD + "    - {x_shape: [8, 4], x_strides: [1]}\n", 3, "1 strides for a shape of 2"),
        (HEAD + "    - {x_shape: [8, 4], x_align: 3}\n", 3, "an alignment is a power of two"),
        (HEAD + "    - {x_shape: [8, 4], inputs: typicl}\n", 3, "did you mean 'typical'"),
        (HEAD + "    - {x_shape: [8, 4], devices: [tpu]}\n", 3, "devices cannot be 'tpu'"),
        (HEAD + "    - {x_shape: [8, 4], sweep: {N: [1]}}\n", 3, "unknown key 'N' .* name it in a shape"),
        (HEAD + "    - {x_shape: [N, 4]}\n", 3, "to sweep N, add"),
        (HEAD + "    - {x_shape: [N, C], sweep: {N: [2]}}\n", 3, "names 'C', which sweep gives no size"),
        (HEAD + "    - x_shape: [N, 4]\n      sweep:\n        N: []\n", 5, "the sweep of N has no values"),
        (HEAD + "    - {x_shape: [8, 4], sweep: [N]}\n", 3, "sweep must map keys to lists"),
        (HEAD + "    - x_shape: [8, 4]\n      sweep: {x_shape: [[2, 2]]}\n", 4, "both swept and set on line 3"),
        (HEAD + "    - x_shape: [8, 4]\n      sweep:\n        training: [no, maybe]\n", 5, "training must be bool"),
        (HEAD + "    - {x_shape: [8, 4], direction: backwards}\n", 3, "did you mean 'backward'"),
        (HEAD + "    - {x_shape: [8, 4], requires_grad: [weight]}\n", 3, "needs `direction: backward`"),
        (HEAD + "    - {x_shape: [8, 4], direction: both, requires_grad: wieght}\n", 3, "did you mean 'weight'"),
        (HEAD + "    - {x_shape: [8, 4], direction: both, requires_grad: no}\n", 3, "needs a gradient"),
        (HEAD + "    - {x_shape: [8, 4], input_shape: [8, 5]}\n", 3, "x_shape and input_shape are the same"),
        (HEAD + "    - {x_shape: [8, 4], dtype: half, dtypes: [half]}\n", 3, "give dtypes or dtype, not both"),
        (HEAD + "    - {x_shape: [8, 1,024]}\n", 3, "no leading zeros and no commas inside"),
        (HEAD + "    - {x_shape: [4294967296, 4294967296]}\n", 3, "more elements than a tensor can hold"),
        (HEAD + "    - {x_shape: (8, 4, label: a}\n", 3, "is never closed"),
        (HEAD + "    - {x_shape: [8, 4], training:true}\n", 3, "space after the colon"),
        (HEAD + "    - {x_shape: [8, 4], label: [a]}\n", 3, "put it in quotes"),
        (HEAD + "    - {x_shape: [8, 4], <<: *nothing}\n", 3, "needs a complete &nothing"),
        (HEAD + "    - {x_shape: [8, 4], <<: 3}\n", 3, "merges mappings only"),
        (HEAD + "    - {x_shape: !!python/name:os.getcwd [8, 4]}\n", 3, "has no meaning here"),
        (HEAD + "    - {x_shape: [8, 4]}\n  dtypes: [half]\n", 4, "dtypes belongs in a row"),
        (HEAD + "    - {x_shape: [8, 4]}\n---\n" + HEAD, 5, "a second document"),
        (HEAD + "    - {label: \x07}\n", 3, "control character U.0007"),
        ("batch_norm:\n  - {x_shape: [8, 4]}\n", 1, "needs `workloads:`"),
        ("batch_norm:\nworkloads:\n  - {x_shape: [8, 4]}\n", 2, "belongs under an op's name"),
        ("```yaml\n" + HEAD, 1, "Markdown's fence"),
        (HEAD + "    - {label: lost}\n", 3, "the row needs .*_shape"),
        (HEAD + "    - [8, 4]\n", 3, "each workload must be a mapping"),
        (HEAD + "    - {x_shape: [8, 4}\n", 3, "broken YAML"),
        (HEAD + "\t- {x_shape: [8, 4]}\n", 3, "a tab; use spaces"),
        (HEAD + "    - x_shape: [8, 4]\n      x_shape: [8, 5]\n", 4, "repeats line 3"),
        (HEAD + "    - {x_shape: [8, 4]}\n  space: {thread: [64]}\n", 4, "no knob 'thread'; did you mean 'threads'"),
        (HEAD + "    - {x_shape: [8, 4]}\n  space: {threads: [many]}\n", 4, "takes values like 128, not 'many'"),
        (HEAD + "    - {x_shape: [8, 4]}\n  space: {threads: []}\n", 4, "has no values"),
        (HEAD + "    - {x_shape: [8, 4]}\n  space: {strategy: [grit]}\n", 4, "did you mean 'grid'"),
        ("batch_norm:\n  workload:\n    - {x_shape: [8, 4]}\n", 2, "did you mean 'workloads'"),
        ("tuning:\n  trails: 4\n", 2, "did you mean 'trials'"),
        ("tuning: {trials: 0}\n", 1, "trials must be a whole number of at least 1"),
        ("tuning:\n  seed: 1\n  trials: yes\n", 3, "trials must be a whole number, not True"),
        ("tuning: {trials: 010}\n", 1, "trials must be a whole number, not '010'"),
        ("tuning: {trials:48}\n", 1, "unknown key 'trials:48'; did you mean 'trials'"),
        ("tuning: {force: true}\n", 1, "unknown key 'force'"),
        ("tuning: {timeout: .nan}\n", 1, "timeout must be .*, not nan"),
        ("tuning: {time_limit: 0}\n", 1, "time_limit must be a number above 0, not 0"),
        ("tuning: {early_stop: 2}\n", 1, "early_stop must be true or false, not 2"),
        ("tuning: {sampler: tpee}\n", 1, "sampler cannot be 'tpee'; did you mean 'tpe'"),
        ("tuning: 48\n", 1, "tuning must be a mapping"),
        ("mm: {workloads: [{m: 2, n: 2, k: 2, tf32: y}]}", 1, "tf32 must be true or false, not 'y'"),
        (HEAD + "    - {x_shape: [8, 4], dtype: a, dtypes: b}\n", 3, "unknown dtype 'b'"),
        ("imports: [[a.py]]\n", 1, "imports takes text"),
        ("imports: [missing.py]\n", 1, "there is no file"),
        ("imports: [no_such_module]\n", 1, "ModuleNotFoundError"),
        ("", 1, "the file is empty"),
        ('// note\n{"a": 1}', 1, "a comment starts with #"),
        ("- a\n", 1, "expected `name: value`"),
        (HEAD, 1, "lists no workloads"),
        (HEAD.encode() + b"    - {label: caf\xe9}\n", 3, "not text in UTF-8"),
    ],
)
def test_a_mistake_is_reported_with_its_file_line_and_cause(load, text, line, cause):
    with pytest.raises(autotune.ManifestError, match=rf"m\.yaml:{line}: .*{cause}"):
        load(text)


def test_all_mistakes_come_at_once(load):
    with pytest.raises(autotune.ManifestError) as caught:
        load(HEAD + "    - {x_shape: [-1]}\n    - {x_shape: [8, 4], dtypes: [f]}\nnope: {}\n")
    assert [line.split(":")[1] for line in str(caught.value).splitlines()] == ["3", "4", "5"]


def test_the_mistakes_of_one_row_come_at_once_too(load):
    row = "    - x_shape: [8, -4]\n      dtypes: [a, b]\n      trainig: no\n      calls: 1\n      calls: 2\n"
    with pytest.raises(autotune.ManifestError) as caught:
        load(HEAD + row + "      eps: small\n")
    assert [line.split(":")[1] for line in str(caught.value).splitlines()] == ["3", "4", "4", "5", "7", "8"]


def test_so_do_those_under_tuning(load):
    with pytest.raises(autotune.ManifestError) as caught:
        load("tuning:\n  trials: 0\n  jobs:\n  sede: 1\n" + HEAD + "    - {x_shape: [-1]}\n")
    assert [line.split(":")[1] for line in str(caught.value).splitlines()] == ["2", "4", "7"]


def test_a_flood_of_mistakes_is_cut_short(load):
    with pytest.raises(autotune.ManifestError) as caught:
        load(HEAD + "    - {x_shape: [-1]}\n" * 150)
    assert str(caught.value).splitlines()[100:] == ["and 50 more"]


def test_a_tileops_entry_stands_for_both_modes(load):
    text = (
        "BatchNormFwdOp:\n  signature: {inputs: {x: any}}\n  roofline: {flops: 1}\n  workloads:\n"
        "    - {x_shape: [8, 64, 32, 32], dtypes: [float16, bfloat16], label: no}\n"
    )
    loaded = load(text)
    assert [entry.id for entry in loaded] == [
        f"no-{dtype}-{mode}" for dtype in ("float16", "bfloat16") for mode in ("training", "no-training")
    ]
    call = workload_of(
        ops.batch_norm, torch.empty(8, 64, 32, 32, dtype=torch.float16), *torch.empty(4, 64), training=True
    )
    assert loaded[0].workload.key == call.key


def test_channels_last_and_scalars(load):
    (entry,) = load(HEAD + "    - {x_shape: [2, 3, 4, 5], memory_format: channels_last, training: true, eps: 1e-3}\n")
    assert (entry.workload["input"].strides, entry.workload["eps"]) == ((60, 1, 15, 3), 1e-3)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    shape=st.lists(st.integers(2, 5), min_size=2, max_size=5),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    offset=st.integers(0, 9),
    affine=st.booleans(),
    training=st.booleans(),
    data=st.data(),
)
def test_every_call_can_be_written_as_a_row_with_the_same_key(load, shape, dtype, offset, affine, training, data):
    strides = data.draw(st.lists(st.integers(0, 30), min_size=len(shape), max_size=len(shape)))
    x, vector = torch.empty(1000, dtype=dtype).as_strided(shape, strides, offset), torch.empty(shape[1])
    for workload in (
        workload_of(ops.batch_norm, x, vector, vector, vector if affine else None, training=training),
        workload_of(ops.batch_norm_backward, x.contiguous(), x, vector if affine else None, vector, vector, training),
    ):
        (entry,) = load(yaml.safe_dump({workload.op: {"workloads": [as_row(workload)]}}))
        assert entry.workload.key == workload.key


@pytest.mark.parametrize(
    "path", [ROOT / "manifest.yaml", *sorted(ROOT.glob("manifests/*.yaml"))], ids=lambda path: path.name
)
def test_the_projects_manifests_load_and_have_distinct_workloads(path):
    loaded = entries(path)
    assert len({entry.workload.key for entry in loaded}) == len(loaded) > 0
