import json
from unittest.mock import Mock

import pytest
from helpers import H100, ROOT, entries, tune, write_manifest
from in_process import run
from small_kernels import doubling, mapped
from stored_winners import store_winner

from autotune.commands.cache.inventory import named_winner
from autotune.core.device import choose
from autotune.manifest.names import Named, told_apart
from autotune.manifest.options import TuningOptions
from autotune.store.trials import Trial
from autotune.store.winners import Winner
from autotune.tuning.run import Run


def workload(shape=(2, 4, 3, 3), statics=None, variant=None, **layout):
    tensors = {"x": {"shape": [8], "dtype": "float32"}, "w": {"shape": list(shape), "dtype": "float32", **layout}}
    return {"op": "op", "tensors": tensors, "statics": statics or {"stride": [1, 1]}, "variant": variant}


def test_each_gains_only_what_tells_it_apart_in_any_order():
    expected = {
        "a-w-5": workload([5]),
        "a-w-2x4x3x3-stride-2x2": workload(statics={"stride": [2, 2]}),
        "a-w-2x4x3x3-stride-1x1-w-channels-last": workload(strides=[36, 1, 12, 4]),
        "a-w-2x4x3x3-stride-1x1-w-contiguous-w_align-4": workload(align=4),
        "a-w-2x4x3x3-stride-1x1-w-contiguous-w_align-16": workload(),
    }
    for names in (list(expected), list(expected)[::-1] * 2):
        assert told_apart([Named("a", expected[name]) for name in names]) == names


def test_kernels_that_differ_only_in_their_code_are_told_apart_by_their_circumstances():
    both = [Named("a", workload(variant=day), {"in": "k.py", "tuned": day}) for day in ("01-02", "01-03")]
    assert told_apart(both) == ["a-tuned-01-02", "a-tuned-01-03"]


def test_the_shipped_winners_are_told_apart_by_their_arguments():
    winners = [Winner.from_json(json.loads(path.read_text())) for path in (ROOT / "cache").glob("*/*/*.json")]
    names = told_apart(list(map(named_winner, winners)))
    assert len({(each.workload["op"], name) for each, name in zip(winners, names, strict=True)}) == len(winners) > 500
    assert not [name for each, name in zip(winners, names, strict=True) if "-tuned-" in name or each.key[:6] in name]


@pytest.mark.quick
def test_every_command_names_and_selects_alike(tmp_path, cache, load):
    rows = [f"    - {{input_shape: [4, 8], mat2_shape: [8, {n}], label: a}}\n" for n in (16, 32)]
    (manifest := tmp_path / "m.yaml").write_text(text := "mm:\n  workloads:\n" + "".join(rows))
    narrow, wide = load(text)
    for selector in ("a-float32-mat2-8x32", f"mm a-float32-{wide.workload.key[:6]}"):
        assert [each.id for each in tune(manifest, match=selector, dry_run=True)] == ["a-float32-mat2-8x32"]
    for entry in (narrow, wide):
        store_winner(cache, entry, H100, entry.op.default_config(entry.workload, H100))
    names = ["4x8-float32-mat2-8x16", "4x8-float32-mat2-8x32"]
    assert (
        sorted(each["id"] for each in run("cache", "list", "--op", "mm", "--json").workloads if not each["shipped"])
        == names
    )
    assert [each["id"] for each in run("show", "--op", "mm", "-k", "mm 4x8-float32", "--json").workloads] == names


def test_a_search_that_found_no_winner_is_still_named(tmp_path, cache):
    doubling(lambda x: mapped(x, lambda value: 3 * value))
    assert tune(write_manifest(tmp_path, "doubled", {"x_shape": [64]}))[0].failures == {"wrong": 1}
    (shown,) = run("show", "--json").workloads
    assert shown["id"] == "64-float32"
    (note,) = cache.glob("workloads/*/*/*")
    note.write_text('{"format": 1, "workload": 3}')
    assert run("show", "-k", shown["key"], "--json").workloads[0]["id"] == f"unnamed-{shown['key']}"
    run("cache", "prune", "--all", "--op", "doubled")
    assert not note.exists()


def test_a_search_is_named_while_it_runs_and_so_if_it_is_killed(tmp_path, cache):
    rows = ({"x_shape": [size]} for size in (256, 128, 384))
    _, tried, _ = listed = entries(write_manifest(tmp_path, "scaled_sine", *rows, imports=["toy_ops.py"]))

    def start(running):
        target = running.study.target
        target.task.log.append(Trial({"block": 8}, "ok", 1.0))
        if target.workload == tried.workload:
            raise KeyboardInterrupt
        store_winner(cache, target, target.device, {"block": 32, "laps": 1})
        running.end("tuned", None)

    executor = Mock(width=lambda model: 1, obstacle=lambda model: None, should_wait=lambda study: False, start=start)
    with pytest.raises(KeyboardInterrupt):
        Run(listed, [choose("cpu")], cache, TuningOptions()).execute(executor, 0, show_progress=False)
    assert {each["id"] for each in run("show", "--json").workloads} == {"128-float32", "256-float32"}
    assert [path.stem for path in cache.glob("workloads/*/*/*")] == [tried.workload.key]
