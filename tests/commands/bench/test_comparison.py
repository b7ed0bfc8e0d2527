from dataclasses import replace

import pytest
from helpers import A100

from autotune import ArgumentError
from autotune.commands.bench.comparison import compare, describe_changes, read_comparable
from autotune.commands.bench.files import as_json
from autotune.commands.bench.results import BenchResult

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("before", "now", "verdict"),
    [
        ({"ours": 2.2}, {"ours": 2.55}, "same"),
        ({"ours": 2.2}, {"ours": 2.9}, "slower"),
        ({"ours": 100}, {"ours": 104}, "same"),
        ({"ours": 100}, {"ours": 108}, "slower"),
        ({"ours": 100}, {"ours": 90}, "faster"),
        ({"ours": 100}, {"ours": 108, "width": 0.05}, "same"),
        ({"ours": 100, "eager": 200}, {"ours": 112, "eager": 220}, "same"),
        ({"ours": 100, "eager": 200}, {"ours": 90, "eager": 180}, "same"),
        ({"ours": 100, "eager": 200, "compile": 150}, {"ours": 112, "eager": 220, "compile": 150}, "slower"),
        ({"ours": 100, "eager": 200}, {"ours": 200, "eager": 400}, "slower"),
        ({"ours": 100, "eager": 200}, {"ours": 100, "eager": 100}, "same"),
    ],
)
def test_verdicts(before, now, verdict, measured, document):
    (change,) = compare(document(measured("a", **before)), document(measured("a", **now)))
    assert (change.verdict, change.fails) == (verdict, verdict == "slower")


def test_another_pytorch_says_nothing_about_the_machine(measured, document):
    old, new = document(measured("a", 100, eager=200)), document(measured("a", 112, eager=220), torch="2.13")
    assert compare(old, new)[0].verdict == "slower"


def test_rows_are_matched_by_workload(measured, document):
    old = document(*(measured(name, 10) for name in ("renamed", "resized", "uncovered", "unselected")))
    new = document(
        replace(measured("renamed", 20), id="label", config={"block": 16}),
        replace(measured("resized", 20), key="larger"),
        BenchResult("add", "uncovered", "skipped", key="add uncovered", reason="no template covers it"),
    )
    changes = compare(old, new)
    assert [(each.id, each.verdict, each.fails) for each in changes] == [
        ("label", "slower", True),
        ("resized", "new", False),
        ("uncovered", "lost", True),
        ("resized", "absent", False),
        ("unselected", "absent", False),
    ]
    assert "1 slower, 1 no longer measured, 1 new, 2 not in this run" in describe_changes(changes)[0]
    assert "from 10.00 to 20.00 µs with another config" in describe_changes(changes)[1]


def test_rows_without_keys_are_matched_by_id(measured, document):
    assert compare(document(replace(measured("a", 10), key=None)), document(measured("a", 20)))[0].fails


def test_what_cannot_be_compared_is_refused(measured, document, tmp_path):
    path = tmp_path / "old.json"
    path.write_text(as_json(document(measured("a", 10)), []))
    with pytest.raises(ArgumentError, match=r"measured on H100.* this is A100"):
        read_comparable(path, document(measured("a", 10), device=A100))
    with pytest.raises(ArgumentError, match="none of the selected workloads"):
        read_comparable(path, document(measured("b", 10)))
