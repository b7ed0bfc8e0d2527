import pytest
from helpers import ROOT, python, tune
from helpers import entries as entries_of

import autotune
from autotune.commands import tune as command
from autotune.commands.bench import run as benches
from autotune.commands.common import read_manifests
from autotune.commands.options import TuneOptions
from autotune.commands.record.imports import imports_of
from autotune.core.device import choose
from autotune.manifest import entries
from autotune.manifest.origin import Origin
from autotune.runtime import settings
from autotune.tuning import run as runs

pytestmark = pytest.mark.quick

ROW = "batch_norm: {workloads: [{x_shape: [%d, 4], training: true, tags: [%s]}]}\n"


def ids(*arguments, **options):
    return [each.id for each in tune(*arguments, dry_run=True, **options)]


def planned(paths, **flags):
    with command.planned(TuneOptions.given(manifests=paths, device="cpu", **flags), None) as both:
        return both[0]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "清单 é"
    (folder / "inner").mkdir(parents=True)
    (folder / "b.YML").write_text(ROW % (3, "later"))
    (folder / "a.yaml").write_text(ROW % (2, "first"))
    (folder / "empty.json").write_text("{}")
    for name in ("._a.yaml", "notes.txt", "manifest.schema.json", "inner/c.yaml"):
        (folder / name).write_text("not: a manifest")
    return folder


def test_a_folder_is_its_manifests_by_name_and_a_file_is_read_once(folder):
    assert ids(folder) == ["2x4-float32", "3x4-float32"]
    assert ids([folder / "b.YML", str(folder)]) == ["3x4-float32", "2x4-float32"]


def test_selection_spans_the_files_and_explains_an_unknown_tag(folder):
    assert ids(folder, tags="later") == ids(folder, match="3x4") == ["3x4-float32"]
    with pytest.raises(autotune.ArgumentError, match="no row has the tag 'latr'; did you mean 'later'"):
        ids(folder, tags="latr")
    with pytest.warns(autotune.AutotuneWarning, match="no row has the tag 'frist'"):
        assert ids(folder, tags=["later", "frist"]) == ["3x4-float32"]


def test_op_selects_the_backward_workloads_of_forward_rows(tmp_path):
    (tmp_path / "m.yaml").write_text("batch_norm: {workloads: [{x_shape: 2x4, training: true, direction: both}]}")
    assert [each.op for each in tune(tmp_path, ops="BatchNormBwdOp", dry_run=True)] == ["batch_norm_backward"]


def test_the_mistakes_of_all_files_come_at_once(folder):
    (folder / "a.yaml").write_text("batch_norm: [")
    (folder / "b.YML").write_text("\n" + ROW % (-1, "a"))
    (folder / "bare").mkdir()
    with pytest.raises(autotune.ManifestError) as caught:
        ids([folder, folder / "bare", folder / "gone.yaml", folder / "script.py"])
    causes = ["broken YAML", "b.YML:2: x_shape must", "bare: the folder has no", "gone.yaml: cannot be read"]
    causes.append("script.py: a manifest is YAML")
    assert all(cause in line for cause, line in zip(causes, str(caught.value).splitlines(), strict=True))


def test_equal_workloads_of_two_files_are_one_search(folder):
    (folder / "c.yaml").write_text(ROW % (2, "again"))
    run = planned([folder])
    assert [each.id for each in run.results] == ["2x4-float32", "3x4-float32", "2x4-float32-2"]
    assert [each.target.entry.calls for each in run.studies.values()] == [2, 1]


def test_each_files_tuning_holds_for_its_own_rows_unless_a_flag_overrules_it(folder):
    (folder / "a.yaml").write_text("tuning: {trials: '5', jobs: 2}\n" + ROW % (2, "a"))
    run = planned([folder])
    assert ([each.target.options.trials for each in run.studies.values()], run.options.jobs) == ([5, 64], 2)
    assert [each.target.options.trials for each in planned([folder], trials=7).studies.values()] == [7, 7]


def test_files_that_disagree_about_the_whole_run_need_a_flag(folder):
    (folder / "a.yaml").write_text("tuning: {jobs: 2}\n" + ROW % (2, "a"))
    (folder / "b.YML").write_text("tuning: {jobs: 3}\n")
    with pytest.raises(autotune.ManifestError, match=r"b.YML:1: jobs is 3, but 2 at .*a.yaml:1; .*--jobs"):
        planned([folder])
    assert planned([folder], jobs=1).options.jobs == 1


def test_one_files_imports_serve_all_but_two_ops_cannot_share_a_name(tmp_path):
    source = "import autotune\n@autotune.op(autotune.Template('unused:kernel'))\ndef twin(x):\n    return x * %d\n"
    for number in (1, 2):
        (tmp_path / f"ops{number}.py").write_text(source % number)
    (tmp_path / "a.yaml").write_text("twin: {workloads: [{x_shape: [4]}]}")
    (tmp_path / "b.yaml").write_text("imports: ops2.py")
    assert ids(tmp_path) == ["4-float32"]
    (tmp_path / "a.yaml").write_text("imports: ops1.py\ntwin: {workloads: [{x_shape: [4]}]}")
    with pytest.raises(autotune.ManifestError, match=r"a\.yaml:2: another manifest imports another op called twin"):
        ids(tmp_path)


def test_a_manifest_of_a_users_ops_does_not_define_the_built_in_ones():
    code = """
        import sys, pathlib, torch
        from autotune.core.device import choose
        from autotune.manifest.loading import load
        entries = load(pathlib.Path(sys.argv[1]), choose("cpu")).entries
        print([int(bool(entries)), int("autotune_kernels.batch_norm.definition" in sys.modules)])
    """
    assert python(code, ROOT / "examples" / "swiglu.yaml") == [1, 0]


def test_a_users_op_may_take_a_built_in_name(tmp_path):
    source = "import autotune\n@autotune.op(autotune.Template('unused:kernel'))\ndef exp(own):\n    return own\n"
    (tmp_path / "ops.py").write_text(source)
    (tmp_path / "a.yaml").write_text("exp: {workloads: [{input_shape: [4]}]}")
    (tmp_path / "b.yaml").write_text("imports: ops.py\nexp: {workloads: [{own_shape: [4]}]}")
    with pytest.raises(autotune.ManifestError, match=r"a\.yaml:1: another manifest imports another op called exp"):
        ids(tmp_path)
    (entry,) = entries_of(tmp_path / "b.yaml")
    built_in = autotune.ops.exp.definition
    assert entry.op.names == ("own",)
    assert (Origin.of(entry.op).load(), Origin.of(built_in).load()) == (entry.op, built_in)
    with pytest.raises(autotune.DefinitionError, match="has taken this built-in op's name"):
        imports_of(built_in)


def test_a_large_run_opens_its_searches_late_and_they_are_the_same(folder, monkeypatch):
    eager = planned([folder])
    monkeypatch.setattr(runs, "LARGE_RUN", 1)
    late = planned([folder])
    assert [(each.status, each.config) for each in late.results] == [("planned", None)] * 2
    assert list(late.studies) == list(eager.studies)
    assert late.results == eager.results


def test_a_large_benchmark_chooses_its_configs_late_and_they_are_the_same(folder, monkeypatch):
    rows, tuning = read_manifests(TuneOptions(manifests=[folder]), choose("cpu"))
    inputs = rows, choose("cpu"), settings.current().cache_dir, tuning
    eager = benches.Bench(*inputs)
    monkeypatch.setattr(benches, "LARGE_RUN", 1)
    late = benches.Bench(*inputs)
    assert [(each.status, each.config) for each in late.results] == [("planned", None)] * 2
    assert [row.result for row in late._open_rows()] == eager.results


@autotune.op(autotune.Template(lambda x: None))
def folded(x):
    return x.view(2, -1)


def test_a_row_that_a_large_run_does_not_rehearse_fails_alone(tmp_path, monkeypatch):
    (tmp_path / "m.yaml").write_text("folded: {workloads: [{x_shape: [4]}, {x_shape: [5]}]}")
    with pytest.raises(autotune.ManifestError, match="its reference rejects"):
        planned([tmp_path])
    monkeypatch.setattr(entries, "LARGE_RUN", 1)
    good, bad = planned([tmp_path]).results
    assert (good.status, bad.status) == ("planned", "failed")
    assert "its reference rejects" in bad.reason
