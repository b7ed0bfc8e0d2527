import pytest

import autotune


@pytest.fixture
def without_builds():
    with autotune.configure(on_miss="torch", allow_torch=True):
        yield
