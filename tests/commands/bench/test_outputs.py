import csv
import io
import json

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

from autotune import ArgumentError
from autotune.cli.bench_table import print_table
from autotune.commands.bench import files
from autotune.commands.bench.document import read_document
from autotune.manifest import sources

pytestmark = pytest.mark.quick

LABELS = [
    "=1+1", "-2", "@SUM(A1)", " +x", "a|b", "[bold]x[/red]", ":smile:", "<b>&amp;", "*a* _b_ `c` ~~d~~", "[x](y)",
    "end\\", "批量 归一", 'q"uo,te',
]  # fmt: skip


def test_rates_and_speedups_follow_from_the_times(measured):
    result = measured("a", 2.0, default=3.0, eager=8.0, compile=5.0)
    assert (result.speedup_default, result.speedup_eager, result.speedup_compile, result.speedup) == (1.5, 4, 2.5, 2.5)
    assert (result.sol_gbps, result.algorithmic_gbps, result.tflops) == (500, 750, 1)
    assert (result.floor_us, result.floor_share) == (0.5, 0.25)
    assert measured("bound by flops", 4.0, traffic=(1e6, 1e9, 1e6)).floor_share == 0.5


def test_json_has_geometric_means_and_reads_back(measured, document, tmp_path):
    run = document(measured("a", 1.0, eager=2.0, compile=1.0), measured("b", 1.0, eager=8.0))
    path = tmp_path / "run.json"
    path.write_text(files.as_json(run, []), encoding="utf-16")  # as PowerShell redirects
    written = json.loads(path.read_bytes())
    assert written["geometric_means"] == {"add": 2.828}
    assert written["geometric_means_by_baseline"] == {"add": {"eager": 4, "compile": 1}}
    assert read_document(path) == run


@pytest.mark.parametrize("width", [80, 120, 220])
def test_the_table_keeps_every_figure_whole(width, measured, document, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    traffic = (3e9, 7e11, 4.5e9)
    row = measured("4x128x1024x1024-float16", 1531.0, traffic=traffic, default=1800.0, eager=16307.0, compile=1705.0)
    print_table(document(row))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(cell_len, lines)) <= width
    figures = "1,531 1.0% 1,800 1.18x 16,307 10.65x 1,705 1.11x 1,960 2,939 457 98% 17.5 21.5"
    assert {*figures.split(), row.id} <= {word for line in lines for word in line.split()}
    assert any(set(figures.split()) <= set(line.split()) for line in lines) == (width == 220)


def test_labels_stay_text_in_a_terminal(measured, document, capsys):
    print_table(document(*(measured(label, 1.0) for label in [*LABELS, "\x1b[2J\n"])))
    out = capsys.readouterr().out
    assert [label for label in [*LABELS, r"\x1b[2J\n"] if label not in out] == []


def test_labels_stay_text_in_csv(measured, document):
    text = files.as_csv(document(*(measured(label, 1.0) for label in [*LABELS, "a;=1", "\t=1"])), [])
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["id"] for row in rows] == [*(f"'{label}" for label in LABELS[:4]), *LABELS[4:], "a;'=1", r"\t=1"]
    assert {(row["device"], row["torch_version"], row["time_us"]) for row in rows} == {
        ("H100, 132 multiprocessors", "2.11", "1.0")
    }


def test_labels_stay_text_in_markdown(measured, document):
    text = files.as_markdown(document(*(measured(label, 1.0) for label in LABELS)), [])
    spans = [token.children for token in MarkdownIt("js-default", {"html": True}).parse(text) if token.children]
    plain = [span[0].content for span in spans if [each.type for each in span] == ["text"]]
    assert [label for label in LABELS if label.strip() not in plain] == []
    assert text.startswith("**H100, 132 multiprocessors**; torch 2.11")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("out.xlsx", "end its name with"),
        ("folder.csv", "is a folder"),
        ("m.json/a.md", "no writable"),
        ("m.json", "input"),
    ],
)
def test_a_bad_output_is_refused(name, cause, tmp_path):
    (tmp_path / "folder.csv").mkdir()
    (tmp_path / "m.json").write_text("{}")
    with pytest.raises(ArgumentError, match=cause):
        files.check_output(tmp_path / name, list(files.FORMATS), [tmp_path / "m.json"])


def test_results_may_lie_among_manifests_but_not_replace_one(tmp_path, document, measured):
    (tmp_path / "m.json").write_text("{}")
    (tmp_path / "results.json").write_text(files.as_json(document(measured("a", 1.0)), []))
    (tmp_path / "redirected.json").touch()
    assert [each.root.path.name for each in sources.read([tmp_path]).documents] == ["m.json"]
    files.check_output(tmp_path / "results.json", list(files.FORMATS), [tmp_path])
    with pytest.raises(ArgumentError, match="is an input"):
        files.check_output(tmp_path / "m.json", list(files.FORMATS), [tmp_path])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[:100], "not whole JSON"),
        (lambda text: "[]", "it has no device"),
        (lambda text: text.replace('"measured"', '"tuned"'), "no measured workload"),
        (lambda text: text.replace('"time_us": 1.0', '"time_us": "fast"'), "time_us of workload 1 cannot be 'fast'"),
        (lambda text: text.replace('"time_us": 1.0', '"time_us": NaN'), "cannot be nan"),
        (lambda text: text.replace('"time_us": 1.0', '"time_us": 0'), "add a has no time_us"),
        (lambda text: text.replace('"model"', '"name"'), "a part of its device is missing"),
    ],
)
def test_a_bad_document_names_its_fault(edit, cause, measured, document, tmp_path):
    path = tmp_path / "old.json"
    path.write_text(edit(files.as_json(document(measured("a", 1.0)), [])))
    with pytest.raises(ArgumentError, match=f"old.json.*{cause}"):
        read_document(path)


def test_a_very_long_table_is_still_aligned(measured, document, capsys):
    print_table(document(*(measured("批" * (size % 3) + str(size), size) for size in range(1, 1002))))
    rows = [line for line in capsys.readouterr().out.splitlines() if "exact" in line]
    assert (len(rows), len(set(map(cell_len, rows)))) == (1001, 1)
