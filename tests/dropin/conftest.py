import pytest

import autotune


@pytest.fixture(scope="session")
def drop_in_cache(tmp_path_factory):
    """The tests share their kernels' binaries. Their winners have different keys."""
    return tmp_path_factory.mktemp("drop-in")


@pytest.fixture(autouse=True)
def folder(drop_in_cache):
    with autotune.configure(cache_dir=drop_in_cache):
        yield drop_in_cache


@pytest.fixture
def no_search(monkeypatch):
    """Call it to fail any later search."""
    return lambda: monkeypatch.setattr("autotune.dropin.searching.search", lambda *_: pytest.fail("it searched"))
