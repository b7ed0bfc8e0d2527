import json

import jsonschema
import pytest
import yaml
from helpers import ROOT
from typer.testing import CliRunner

from autotune.cli import app
from autotune.definition import registry
from autotune.manifest.keys import TENSOR_KEYS, RowKeys
from autotune.manifest.options import TuningKeys
from autotune.manifest.schema import manifest_schema

pytestmark = pytest.mark.quick

COMMITTED = json.loads((ROOT / "manifest.schema.json").read_text())
MANIFESTS = [
    ROOT / "manifest.yaml",
    *sorted(ROOT.glob("manifests/**/*.yaml")),
    *sorted(ROOT.glob("examples/**/*.yaml")),
]


def test_the_committed_schema_is_current():
    built_in = list(registry.built_in().values())
    jsonschema.Draft7Validator.check_schema(COMMITTED)
    assert manifest_schema(built_in) == COMMITTED, "run: autotune ops --schema > manifest.schema.json"


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_projects_manifests_are_valid(path):
    assert list(jsonschema.Draft7Validator(COMMITTED).iter_errors(yaml.safe_load(path.read_text()))) == []


@pytest.mark.parametrize(
    "text",
    [
        "tuning: {trails: 3}",
        "tuning: {sampler: best}",
        "tuning: {trials: 0}",
        "batch_norm: {space: {thread: [64]}}",
        *(
            f"BatchNormFwdOp: {{workloads: [{{{row}}}]}}"
            for row in ("trainig: true", "x_shape: [-1]", "dtypes: [flaot16]", "direction: up", "training: 3")
        ),
    ],
)
def test_an_editor_sees_a_mistake(text):
    assert not jsonschema.Draft7Validator(COMMITTED).is_valid(yaml.safe_load(text))


def test_an_editor_has_help_for_every_key():
    shared = COMMITTED["$defs"]
    described = [shared[key] for key in (*RowKeys.model_fields, *TENSOR_KEYS)]
    described += [shared["TuningKeys"]["properties"][key] for key in TuningKeys.model_fields]
    assert all(each["description"] for each in described)


def test_the_command_covers_a_users_op(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_ops", {})  # whatever earlier tests have left there
    (tmp_path / "mine.py").write_text(
        "import autotune\nprint('noise')\n"
        "@autotune.op(autotune.Template('unused:kernel', space={'tile': [1]}))\n"
        "def shifted(data, by: int = 1):\n    return data + by\n"
    )
    printed = CliRunner().invoke(app, ["ops", "--schema", "--import", str(tmp_path / "mine.py")]).stdout
    validator = jsonschema.Draft7Validator(json.loads(printed))
    assert validator.is_valid({"shifted": {"space": {"tile": [2]}, "workloads": [{"data_shape": [4], "by": 2}]}})
    assert not validator.is_valid({"shifted": {"workloads": [{"data_shape": [4], "by": 0.5}]}})
