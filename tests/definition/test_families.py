"""How the folders of kernels/ are found."""

import pytest

from autotune import DefinitionError
from autotune.definition import families


@pytest.mark.parametrize("files", [["definition.py"], ["definition.py", "__init__.py"]], ids=["absent", "empty"])
def test_a_family_that_lists_no_names_is_told_which_file_must(files, tmp_path, monkeypatch):
    (folder := tmp_path / f"kernels_{len(files)}" / "row_scale").mkdir(parents=True)
    for name in files:
        (folder / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(families, "BUILT_IN", folder.parent.name)
    with pytest.raises(DefinitionError, match=r"row_scale/__init__\.py must list in `__all__`"):
        families.import_ops.__wrapped__()
