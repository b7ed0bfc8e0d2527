import pytest
from helpers import H100

from autotune.core.device import choose
from autotune.workers import card

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("kind", "waited", "count"), [("cpu", 50, 0), ("cpu", 900, 1), ("cuda", 900, 0)])
def test_threads_that_wait_for_a_core_bring_a_warning(kind, waited, count, tmp_path, monkeypatch):
    monkeypatch.setattr(card, "_THREADS", tmp_path)
    counts, said = tmp_path / "1" / "schedstat", []
    counts.parent.mkdir()
    counts.write_text("1000 70000 3\n")
    with card.watching_cores(choose("cpu") if kind == "cpu" else H100, said.append):
        counts.write_text(f"2000 {70000 + waited} 9\n")
    assert len(said) == count
