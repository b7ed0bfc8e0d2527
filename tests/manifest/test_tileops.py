import textwrap

import pytest
from helpers import tune
from torch import Tensor

import autotune

pytestmark = pytest.mark.quick

FLAT = """\
adts: {Layout: {sum: {}}}
MagicNormFwdOp:
  signature: {inputs: {x: {dtype: "float16 | bfloat16"}}}
  workloads:
  - {x_shape: [4, 4], spells: 3, dtypes: [float16], label: "m"}
PlannedFwdOp: {status: spec-only, workloads: []}
BatchNormBwdOp:
  family: normalization
  status: implemented
  signature:
    params: {}
    shape_rules:
      - "mean.shape == (x.shape[1],)"
  workloads:
  - {x_shape: [6, 4], dtypes: [float16], label: "head"}
  source: {kernel: kernels/norm.py, kernel_map: {main: Main}}
"""
BY_SIGNATURE = """\
BatchNormFwdOp:
  signature:
    forall: {B: Dim, C: Dim, L: Shape, T: "DType[float16 | bfloat16]"}
    params: {training: {type: bool, default: false}, eps: {type: float, default: 1.0e-3}}
    inputs:
      x: {dtype: T, shape: "[B, C, *L]"}
      running_mean: {dtype: float32, shape: "[C]", optional: true}
      running_var: {dtype: float32, shape: "[C]", optional: "present(running_mean)"}
      weight: {dtype: float32, shape: "[C]", optional: true}
      bias: {dtype: float32, shape: "[C]", optional: true}
  workloads:
  - {B: 2, C: 6, L: [3, 3], some: [running_mean, weight], dtype_cases: [{T: float16}, {T: bfloat16}], label: a}
  - {B: 5, C: 6, L: [], training: true, dtype_cases: [{T: float16}], label: b}
"""


def test_an_op_that_we_lack_is_an_error_unless_it_is_left_out(tmp_path):
    (tmp_path / "m.yaml").write_text(FLAT)
    with pytest.raises(autotune.ManifestError, match=r":2: unknown op 'MagicNormFwdOp'; did you.*\n.*:6: unknown op"):
        tune(tmp_path, dry_run=True)
    with pytest.warns(autotune.AutotuneWarning, match="left out the unknown ops 'MagicNormFwdOp', 'PlannedFwdOp'"):
        skipping = tune(tmp_path, dry_run=True, skip_unknown=True)
    assert [each.id for each in skipping] == ["head-float16-training", "head-float16-no-training"]
    assert tune(tmp_path, dry_run=True, ops="batch_norm_backward") == skipping


def test_entries_may_stand_under_ops(load):
    assert load("ops:\n" + textwrap.indent(BY_SIGNATURE, "  ")) == load(BY_SIGNATURE)
    with pytest.raises(autotune.ManifestError, match=":3: unknown op 'MagicNormFwdOp'"):
        load("ops:\n" + textwrap.indent(FLAT, "  "))


def test_a_misspelt_key_of_ours_is_not_skipped_as_an_op(tmp_path):
    (tmp_path / "m.yaml").write_text("tunning: {trials: 3}\n" + FLAT)
    with pytest.raises(autotune.ManifestError, match="did you mean 'tuning'"):
        tune(tmp_path, dry_run=True, skip_unknown=True)


def test_rows_that_leave_their_shapes_to_the_signature(load, rows):
    found = load(BY_SIGNATURE)
    expected = rows(
        "{x_shape: [2, 6, 3, 3], dtypes: [half, bf16], training: false, bias_shape: null, label: a}",
        "{x_shape: [5, 6], dtype: half, training: true, label: b, "
        "running_mean: null, running_var: null, weight: null, bias: null}",
    )
    assert [(each.id, each.workload) for each in found] == [(each.id, each.workload) for each in expected]
    assert found[0].workload["eps"] == 1e-3


def test_a_signatures_arithmetic_and_type_families(load):
    @autotune.op(autotune.Template("unused:kernel"))
    def packed(a: Tensor, scale: Tensor, flipped: bool, group: int) -> Tensor:
        return a

    (entry,) = load("""\
packed:
  signature:
    types:
      Matrix:
        params: {t: Bool, R: Dim, C: Dim}
        match: t
        cases: [{when: false, is: "[R, C]"}, {when: true, is: "[C, R]"}]
    forall: {M: Dim, K: Dim, T: DType}
    params: {flipped: {default: false}, group: {default: 4}}
    let: {G: "K // group"}
    inputs: {a: {dtype: T, shape: "Matrix[flipped, M, K]"}, scale: {dtype: float32, shape: "[2 * G + 1]"}}
  workloads: [{M: 3, K: 8, flipped: true, dtype_cases: [{T: float16}]}]
""")
    assert [(spec.shape, spec.dtype) for spec in entry.workload.present.values()] == [
        ((8, 3), "float16"),
        ((5,), "float32"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("B: 2, ", "", "the row needs B"),
        ("[B, C, *L]", "[B, print(C)]", "`print.C.` is not supported"),
        ("[B, C, *L]", "[B, C // 0]", "does not fit the signature"),
        ("some: [running_mean, weight]", "some: [wieght]", "some names .'wieght'."),
    ],
)
def test_a_row_that_does_not_fit_its_signature(load, old, new, cause):
    with pytest.raises(autotune.ManifestError, match=rf"m\.yaml:12: .*{cause}"):
        load(BY_SIGNATURE.replace(old, new))
