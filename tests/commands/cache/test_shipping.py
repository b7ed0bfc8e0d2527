"""A library carries its own winners: as a folder that its ops name, or as a plain module."""

import json
import operator
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import A100, H100, SUPPORT, python, workload_of
from in_process import run
from marked_op import block_and_mark
from small_kernels import mapped, request_of
from stored_winners import store_winner
from toy_ops import row_sums

import autotune
from autotune.core.device import choose
from autotune.definition import registry
from autotune.manifest.entries import Entry
from autotune.store.winners import Winners

TUNED = {"block": 8, "mark": 2, "fault": "none"}
PROJECT = """
[project]
name = "tinylib"
version = "1"
[tool.setuptools.package-data]
tinylib = ["marked_winners/**/*.json"]
"""
USER = """
    import json, os, pathlib, torch, autotune
    from tinylib import configs
    from tinylib.ops import block_and_mark, marked
    ran = block_and_mark(marked)
    proofs = [json.loads(path.read_text())["failure"] for path in pathlib.Path("cache").glob("proofs/*/*.jsonl")]
    print(json.dumps([ran, autotune.stats()["exact"], proofs, configs.config("marked", x=torch.ones(64))]))
"""


def store(cache, function, config, *arguments, device=None, named=None, **changes):
    entry = Entry(function.definition, "", workload_of(function, *arguments, **named or {}))
    store_winner(cache, entry, device or choose("cpu"), config, **changes)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Its source, with the op imported, and a winner in the author's cache."""
    monkeypatch.setattr(registry, "_winner_folders", {})
    (package := tmp_path / "source" / "tinylib").mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(SUPPORT / "marked_op.py", package / "ops.py")
    store(tmp_path / "author", autotune.load_op("marked", str(package / "ops.py")), TUNED, torch.ones(64))
    return package


def export(library, *flags, status=0):
    cache = library.parents[1] / "author"
    return run("cache", "export", *flags, "--import", library / "ops.py", "--cache-dir", cache, status=status)


def test_a_user_of_the_wheel_gets_the_tuned_config_once_it_is_proved(library, tmp_path, monkeypatch):
    export(library, "--winners", library / "marked_winners")
    export(library, "--python", library / "configs.py")
    (shipped,) = library.glob("marked_winners/*/marked/*.json")
    assert str(tmp_path) not in shipped.read_text() + (library / "configs.py").read_text()
    (library.parent / "pyproject.toml").write_text(PROJECT)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", library.parent], check=True)  # which goes through a wheel
    shutil.rmtree(library.parent)
    shutil.rmtree(tmp_path / "author")
    (tmp_path / "user").mkdir()
    monkeypatch.chdir(tmp_path / "user")
    settings = {"PYTHONPATH": str(tmp_path / "site"), "AUTOTUNE_CACHE_DIR": "cache", "AUTOTUNE_ALLOW_TORCH": "0"}
    assert python(USER, **settings) == [[8, 2], 1, [None], TUNED]


def test_a_shipped_winner_is_an_ordinary_one(library, cache):
    export(library, "--winners", library / "marked_winners")
    marked, x = autotune.load_op("marked"), torch.ones(64)
    assert [(each.source, each.config) for each in (autotune.explain(marked, x), autotune.explain(marked, x[:32]))] == [
        ("exact", TUNED),
        ("nearest", TUNED),
    ]
    (listed,) = run("cache", "list", "--json").workloads
    assert (listed["status"], listed["shipped"]) == ("current", True)

    winners = Winners(cache)
    winners.reject(next(winners.find(workload_of(marked, x), choose("cpu"))))
    run("cache", "prune", "--stale")
    assert autotune.explain(marked, x).source == "default"
    store(cache, marked, TUNED | {"mark": 1}, x)
    assert autotune.explain(marked, x).config["mark"] == 1


def test_with_no_reference_a_shipped_winner_must_agree_with_its_finalists(library, cache, monkeypatch):
    source = (library / "ops.py").read_text().replace("    winners=", "    has_reference=False,\n    winners=")
    (library / "ops.py").write_text(source)
    marked, author = autotune.load_op("marked", str(library / "ops.py")), library.parents[1] / "author"
    programs = {mark: request_of(marked, TUNED | {"mark": mark}, shape=(64,)).program.key for mark in (2, 1)}
    finalists = [{"config": TUNED | {"mark": mark}, "program": key, "time_us": 9} for mark, key in programs.items()]
    shutil.rmtree(author)
    store(author, marked, TUNED, torch.ones(64), finalists=finalists)
    export(library, "--winners", library / "marked_winners")
    monkeypatch.setattr("autotune.commands.misses.tune", lambda *_: pytest.fail("it searched"))
    assert block_and_mark(autotune.load_op("marked")) == (8, 2)
    assert len([*cache.glob("binaries/*.json")]) == 2


def test_a_namesake_neither_hides_nor_takes_a_librarys_winners(library, cache):
    export(library, "--winners", library / "marked_winners")
    theirs = autotune.load_op("marked")

    @autotune.op(
        autotune.Template(lambda x, block: mapped(x, operator.neg), space={"block": [1]}), winners=cache / "elsewhere"
    )
    def marked(x: torch.Tensor) -> torch.Tensor:
        return -x

    assert [autotune.explain(each, torch.ones(64)).source for each in (theirs, marked)] == ["exact", "default"]


def test_a_winner_of_an_earlier_kernel_is_neither_served_nor_exported(library, cache):
    export(library, "--winners", library / "marked_winners")
    (library / "ops.py").write_text((library / "ops.py").read_text().replace("2.0**-30", "2.0**-31"))
    assert "its program has changed" in export(library, "--winners", library / "marked_winners", status=2).err
    assert autotune.explain(autotune.load_op("marked"), torch.ones(64)).source == "nearest"


def test_bad_destinations_are_refused_and_nothing_is_lost(library):
    (mine := library / "mine.py").write_text("\nprecious = 1\n")
    for flags, message in [
        ([], "name one thing to write"),
        (["a.tar.gz", "--python", "a.py"], "name one thing to write"),
        (["--python", mine], "is no exported module"),
        (["--python", library / "configs.txt"], "ends in .py"),
        (["--winners", mine], "is a file"),
        (["--winners", library.parents[1] / "author" / "winners"], "a part of the cache"),
    ]:
        assert message in export(library, *flags, status=2).err
    assert mine.read_text() == "\nprecious = 1\n"
    assert "no imported op has winners=" in export(library, "--winners", library / "misspelt").err
    with pytest.raises(autotune.DefinitionError, match=r"mine\.py is a file"):
        autotune.op(autotune.Template(mapped), winners=mine)


def exported(cache):
    for _ in range(2):  # it replaces its own file
        run("cache", "export", "--python", cache / "winners.py", "--cache-dir", cache)
    return runpy.run_path(str(cache / "winners.py"))


def test_the_module_picks_by_sizes_layout_and_device(library, cache):
    marked, x = autotune.load_op("marked"), torch.ones(64)
    for mark, tensor, device in [
        (1, x, None),
        (2, torch.ones(1024), None),
        (3, torch.ones(128)[::2], None),
        (4, x, H100),
        (5, x, A100),
    ]:
        store(cache, marked, TUNED | {"mark": mark}, tensor, device=device)
    module = exported(cache)
    config, nearest = (
        lambda pick=module[name], **given: pick("marked", **given)["mark"] for name in ("config", "nearest")
    )
    assert [config(x=x), config(x=(1024,)), config(x=torch.ones(128)[::2])] == [1, 2, 3]
    assert [config(x=(64,), device=name) for name in ("cpu", "H100", "sm_90", "sm_80")] == [1, 4, 4, 5]
    assert [nearest(x=torch.ones(size)) for size in (8, 200, 300)] == [1, 1, 2]
    assert nearest(x=(64,), device="l40s") in (4, 5)
    for given, message in [
        ({"x": x[:8]}, r"marked\(x=\(8,\)\) has no winner on cpu"),
        ({"x": x.half()}, "has no winner"),
        ({"x": (64,)}, "several winners of marked fit; give device"),
        ({"device": "cpu"}, "give x"),
    ]:
        with pytest.raises(LookupError, match=message):
            config(**given)
    with pytest.raises(TypeError, match="no argument 'y'"):
        config(y=x)
    module["config"]("marked", x=x).clear()
    assert config(x=x) == 1


def test_the_module_keeps_a_dynamic_size_within_its_range(cache):
    registry.register(row_sums.definition)
    for halved, chunk in ((False, 4), (True, 16)):
        config = {"chunk": chunk}
        finalists = [{"config": config, "sizes": {"rows": [5, 17]}}]
        store(cache, row_sums, config, torch.ones(8, 3), named={"halved": halved}, finalists=finalists)
    module = exported(cache)
    assert module["config"]("row_sums", x=(17, 3), bias=None, halved=True) == {"chunk": 16}
    assert module["nearest"]("row_sums", x=(18, 3), halved=False) == {"chunk": 4}
    for given in ({"x": (18, 3), "halved": True}, {"x": (8, 3), "bias": (8,), "halved": True}, {"x": (8, 3)}):
        with pytest.raises(LookupError):
            module["config"]("row_sums", **given)


def test_the_module_needs_only_python_and_keeps_text_as_text(cache, monkeypatch):
    text = "'''\"\"\"\\\n}]; raise SystemExit(3)  # \u202e\udc80 WINNERS: dict[str, list[dict[str, Any]]] = {}"

    @autotune.op(autotune.Template(lambda x, label: mapped(x, operator.neg), space={"label": [text]}))
    def noted(x: torch.Tensor, note: str, limit: float) -> torch.Tensor:
        return -x

    store(cache, noted, {"label": text}, torch.ones(8), text, float("inf"))
    monkeypatch.delitem(registry._ops, "noted")  # as when the command is given no --import
    exported(cache)
    code = "import json, sys, winners; print(json.dumps(winners.config('noted', **json.load(sys.stdin))))"
    given = json.dumps({"x": [8], "note": text, "limit": float("inf")})
    printed = subprocess.check_output([sys.executable, "-S", "-E", "-c", code], cwd=cache, input=given, text=True)
    assert json.loads(printed) == {"label": text}
