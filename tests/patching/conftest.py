import pytest

import autotune


@pytest.fixture
def without_builds():
    with autotune.configure(on_miss="torch", allow_torch=True):
        yield


@pytest.fixture
def with_operators(without_builds, tmp_path):
    """A recording keeps our operators in a compiled graph, though PyTorch serves inside them."""
    with autotune.record(tmp_path / "recorded.yaml"):
        yield
