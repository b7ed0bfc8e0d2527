"""The tables of keys in the manual list what the models declare."""

import re

import pytest
import yaml
from helpers import ROOT

from autotune.manifest.keys import TENSOR_KEYS, FileKeys, RowKeys
from autotune.manifest.options import TuningKeys

pytestmark = pytest.mark.quick

PAGE = (ROOT / "docs" / "manifests.md").read_text()


def table(heading):
    """The other cells of each row of the first table under a heading, by the row's key."""
    lines = re.search(rf"(?m)^#+ {heading}\n(?s:.*?)^\|---.*\n((?:\|.*\n)+)", PAGE)[1].splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {key.strip("`"): cells for key, *cells in rows}


def test_the_keys_of_a_file_and_of_a_tensor():
    assert list(table("The file")) == [*FileKeys.model_fields, "<op>"]
    assert list(table("Rows")) == [f"<tensor>_{key}" for key in TENSOR_KEYS]


@pytest.mark.parametrize(("heading", "model"), [("Tuning", TuningKeys), ("Keys of every row", RowKeys)])
def test_keys_with_their_defaults_and_choices(heading, model):
    rows, declared = table(heading), model.model_json_schema()["properties"]
    assert list(rows) == list(declared)
    for key, (default, meaning) in rows.items():
        expected = declared[key]["default"]
        assert yaml.safe_load(default.strip("`")) == (None if expected in ("", []) else expected), key
        for choice in declared[key].get("items", declared[key]).get("enum", ()):
            assert f"`{choice}`" in default + meaning, key
