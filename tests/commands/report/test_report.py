import json
import sys
from xml.etree import ElementTree

import pytest
from helpers import H100

from autotune import ArgumentError, AutotuneWarning, UnsupportedError
from autotune.commands.bench.document import read_document
from autotune.commands.report.charts import speedup_image
from autotune.store.trials import Trial, TrialLog


@pytest.mark.quick
def test_the_cache_alone_gives_every_device_and_state(project):
    h100, a100 = project.report()
    assert (h100["hardware"], len(h100["workloads"]), len(a100["workloads"])) == ("H100, 132 multiprocessors", 25, 1)
    by_id = {each["id"]: each for each in h100["workloads"]}
    assert (by_id["128-float32"]["peers"], by_id["128-float32"]["bytes"]) == (
        {"eager": 30, "compile": None, "default": 20},
        1024,
    )
    assert by_id["256-float32"]["status"] == "stale"
    assert "autotune tune" in by_id["256-float32"]["winner"]["remedy"]
    assert by_id["512-float32"]["winner"]["command"].endswith("--op scaled_sine --import FILE -k 512-float32")
    assert [each["failures"][0]["cause"] for each in by_id.values() if each["status"] == "untuned"] == ["crash"]


def test_a_search_is_summarised(project):
    (device,) = project.report(project.manifest, "--tag", "few", "--device", "h100")
    first = device["workloads"][0]
    assert (len(device["workloads"]), first["id"]) == (3, project.built.id)
    assert [each["trial"] for each in first["progress"]] == [1, 2, 3, 4, 5, 6]
    assert [(each["cause"], each["count"]) for each in first["failures"]] == [("wrong", 2), ("build", 1)]
    laps, block = first["knobs"]
    assert (laps["name"], block["name"], laps["importance"] > 0.9) == ("laps", "block", True)
    assert [(each["value"], each["loss"], each["chosen"]) for each in laps["values"]] == [
        ("1", 0, True),
        ("20", 19, False),
    ]


def test_a_benchmark_gives_labels_ceilings_and_all_of_a_rows_times(project):
    (device,) = project.report("--bench", project.bench, "-k", "script")
    (row,) = device["workloads"]
    assert (row["id"], row["time"], row["peers"]) == (project.built.id, 4, {"eager": 8, "compile": 6, "default": None})
    assert device["ceilings"] == {"gbps": 2900, "tflops": 790}


def test_damage_and_earlier_templates_cost_no_other_row(project):
    log = TrialLog(project.cache, H100.name, "scaled_sine", project.built.workload.key)
    log.append(Trial({"block": 64, "laps": 1}, "ok", 0.5, code="another template"))
    log.path.write_text(log.path.read_text() + '{"format": 1, "con')
    stored = sorted(project.cache.glob(f"winners/{H100.name}/*/*"))
    torn, odd = [path for path in stored if path.stem != log.path.stem][:2]
    torn.write_text("{")
    document = json.loads(odd.read_text())
    document["finalists"][0]["interval_us"] = "wide"
    odd.write_text(json.dumps(document))
    with pytest.warns(AutotuneWarning) as warnings:
        workloads = project.report()[0]["workloads"]
    named = [path for path in (log.path, torn, odd) if any(str(path) in str(each.message) for each in warnings)]
    assert (len(named), len(workloads), max(each["trials"] for each in workloads)) == (3, 23, 9)


def test_bad_input_leaves_an_earlier_report_alone(project):
    project.page.write_text("earlier")
    for flags, cause in [
        (["--tag", "few"], "--tag needs a manifest"),
        (["-k", "nothing"], "holds no winner or trial"),
        (["--bench", project.manifest], "is not the JSON of `autotune bench`"),
        (["--bench", project.bench, "--device", "a100"], "the benchmark is of H100"),
        (["-o", project.bench], "end its name with .html"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            project.report(*flags)
    assert project.page.read_text() == "earlier"


def test_a_missing_library_says_what_to_install(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    with pytest.raises(UnsupportedError, match="pip install vl-convert-python"):
        project.report()


def test_the_standalone_chart_names_the_device_and_keeps_labels_as_text(project):
    chart = ElementTree.fromstring(speedup_image(read_document(project.bench), ".svg"))
    texts = list(chart.itertext())
    assert {"Speed-ups on H100, 132 multiprocessors", "torch 2.11", "over torch.compile"} <= set(texts)
    assert [text[:4] for text in texts if text.startswith(("2.00", "1.50", "</script>"))] == ["</sc", "2.00", "1.50"]
