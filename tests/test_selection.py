"""`make test-quick` reaches every layer."""

import pytest
from helpers import ROOT


@pytest.mark.quick
def test_every_folder_of_tests_has_a_quick_one():
    files = list(ROOT.glob("tests/*/**/test_*.py"))
    assert {path.parent for path in files if "pytest.mark.quick" in path.read_text()} == {path.parent for path in files}
