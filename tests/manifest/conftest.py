import pytest
from helpers import entries

from autotune.definition import registry


@pytest.fixture(autouse=True)
def own_ops(monkeypatch):
    """The ops that a test defines end with it."""
    monkeypatch.setattr(registry, "_ops", dict(registry._ops))


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """The entries of a manifest with this content."""
    path = tmp_path_factory.mktemp("manifest") / "m.yaml"

    def entries_of(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return entries(path)

    return entries_of


@pytest.fixture(scope="session")
def rows(load):
    """The entries of these rows of one op."""
    return lambda *rows, op="batch_norm": load(f"{op}:\n  workloads:\n" + "".join(f"    - {row}\n" for row in rows))
