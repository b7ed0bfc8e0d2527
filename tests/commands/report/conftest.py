import json
import re
from functools import cache
from types import SimpleNamespace

import pytest
from helpers import A100, H100, entries, request_for, write_manifest
from stored_winners import store_winner
from typer.testing import CliRunner

from autotune.cli import app
from autotune.commands.bench.document import Document
from autotune.commands.bench.files import as_json
from autotune.commands.bench.results import BenchResult
from autotune.store.binaries import Binaries
from autotune.store.trials import Trial, TrialLog
from autotune.timing.ceilings import Ceilings

MARKUP = "</script><!--<img src=x onerror=alert(1)> $style 批"
WINNER = {"block": 32, "laps": 1}
TRIALS = [
    *(
        ({"block": block, "laps": laps}, "ok", 10 * laps + abs(block - 32) / 50)
        for laps in (20, 1)
        for block in (8, 32, 128)
    ),
    ({"block": 1, "laps": 1}, "build", None, MARKUP),
    ({"block": 2, "laps": 1}, "wrong", None, "out differs"),
    ({"block": 4, "laps": 1}, "wrong", None, "out differs"),
]


@pytest.fixture(scope="session", autouse=True)
def one_bundle():
    """Bundling the chart library's script takes two seconds."""
    library = pytest.importorskip("vl_convert")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "javascript_bundle", cache(library.javascript_bundle))
        yield


@pytest.fixture
def project(tmp_path):
    """On an H100: a built winner, a stale one, a search that found none, and 22 winners more. On an A100: one."""
    rows = [{"x_shape": [128 * size], "tags": ["few"] * (size < 4)} for size in range(1, 26)]
    rows[0]["label"] = MARKUP
    manifest, folder = write_manifest(tmp_path, "scaled_sine", *rows, imports=["toy_ops.py"]), tmp_path / "cache"
    built, stale, hopeless, *others = entries(manifest)
    store_winner(folder, built, H100, WINNER, trials=TRIALS)
    store_winner(folder, stale, H100, WINNER, program="earlier")
    TrialLog(folder, H100.name, "scaled_sine", hopeless.workload.key).append(Trial(WINNER, "crash", None, "SIGSEGV"))
    for place, entry in enumerate(others):  # the last three are slower than PyTorch
        store_winner(folder, entry, H100, WINNER, torch_us=28.5 - place)
    store_winner(folder, built, A100, WINNER)
    (tmp_path / "kernel.so").write_bytes(b"never loaded")
    binaries = Binaries(folder)
    descriptor = {"key": binaries.key(request_for(built.op, built.workload, WINNER, H100)), "source": f"// {MARKUP}"}
    deployed = {"headers": {"absent.h": ""}, "toolchain": {}, "callbacks": [], "built_with": ""}
    binaries.add(tmp_path / "kernel.so", [descriptor | deployed])

    row = BenchResult("scaled_sine", built.id, "measured", key=built.workload.key, config=WINNER, time_us=4.0)
    row.torch_us, row.compile_us = 8.0, 6.0
    row.set_rates((1024, 512, 1024), None)
    bench, page = tmp_path / "bench.json", tmp_path / "report.html"
    bench.write_text(as_json(Document(H100, {"torch": "2.11"}, Ceilings(2900.0, 790.0), [row]), []))

    def report(*flags):
        arguments = ["report", "-o", page, "--cache-dir", folder, *flags]
        assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
        return json.loads(re.search('type="application/json">(.*?)</script>', page.read_text("utf-8"))[1])["devices"]

    return SimpleNamespace(
        manifest=manifest, cache=folder, bench=bench, page=page, report=report, markup=MARKUP, built=built
    )
