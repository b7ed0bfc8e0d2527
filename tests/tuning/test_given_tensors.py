import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from given_ops import LONG, SHORT, greatest_of_sorted, hasty_sums, push, segment_sums, segments
from helpers import entries, logged_trials, served_by, tune, winner_files, write_manifest
from kept_workers import kept_pool
from safetensors.torch import save_file

import autotune
from autotune.commands.bench.run import Bench
from autotune.commands.cache.verify import verify
from autotune.commands.check import check
from autotune.commands.options import CacheOptions, CheckOptions
from autotune.commands.report.history import read_trials
from autotune.core.device import choose
from autotune.manifest.options import TuningOptions
from autotune.runtime.dispatch import forget_plans
from autotune.store.winners import Winner
from autotune.tuning.local import LocalExecutor
from autotune.workers.events import Done, Lost
from autotune.workers.prover import prover


@pytest.fixture(scope="module")
def binaries(tmp_path_factory):
    return tmp_path_factory.mktemp("given")


@pytest.fixture(autouse=True)
def cache(binaries):
    """The tests share their builds, and nothing else."""
    forget(binaries, "winners", "trials", "proofs")
    with autotune.configure(cache_dir=binaries, on_miss="nearest"):
        yield binaries


def forget(cache, *folders):
    for name in folders:
        shutil.rmtree(cache / name, ignore_errors=True)
    forget_plans()


def outcomes(result):
    return {trial.config["way"]: trial.status for trial in result.trials}


def assert_served(op, *arguments, source="exact"):
    out, sources = served_by(lambda: op(*arguments))
    torch.testing.assert_close(out, op.__wrapped__(*arguments))
    assert sources == {source: 1}


@pytest.mark.quick
def test_the_values_decide_the_winner_and_are_not_searched_twice(cache, monkeypatch):
    first = segment_sums.tune(*segments(SHORT), progress=False)
    assert (first.status, first.config, first.trials_run) == ("tuned", {"way": "by_length"}, 3)
    assert outcomes(first) == {"by_length": "ok", "fixed": "ok", "positive_only": "wrong"}
    again = segment_sums.tune(*segments(SHORT), progress=False)
    assert (again.status, again.trials_run, again.time_us) == ("cached", 0, first.time_us)
    assert outcomes(again) == outcomes(first)

    other = segment_sums.tune(*segments(LONG), progress=False)
    assert (other.status, other.config) == ("tuned", {"way": "fixed"})
    assert min(trial.time_us for trial in other.trials if trial.time_us) >= 2500
    back = segment_sums.tune(*segments(SHORT), progress=False)
    assert (back.config, back.trials_run, len(winner_files(cache))) == (first.config, 0, 1)

    monkeypatch.setattr(prover, "check", None)
    assert_served(segment_sums, *segments(LONG))


def test_a_config_that_was_wrong_on_some_values_does_not_win_on_others(cache):
    assert outcomes(hasty_sums.tune(*segments(LONG), progress=False)) == {"fixed": "ok", "short_only": "wrong"}
    assert hasty_sums.tune(*segments(SHORT), progress=False, force=True).config == {"way": "fixed"}
    winner = Winner.from_json(json.loads(winner_files(cache)[0].read_text()))
    reported = read_trials(next(cache.glob("trials/*/*/*")), winner)
    assert [(each.status, each.given == winner.given) for each in reported] == [("wrong", False), ("ok", True)]
    assert_served(hasty_sums, *segments(LONG))


def test_invalid_values_fail_and_do_not_spoil_the_valid_ones():
    hasty_sums.tune(*segments(SHORT), progress=False)
    with pytest.raises(autotune.BuildError, match=r"(?s)all 2 .* on the given inputs.*Mend the kernel.*show --op"):
        hasty_sums.tune(*segments(LONG[::-1]), progress=False)
    with pytest.raises(autotune.BuildError, match="cannot be prepared: IndexError"):
        hasty_sums.tune(*segments([0, 1, 2, 3, 999]), progress=False)
    assert hasty_sums.tune(*segments(SHORT), progress=False).config == {"way": "short_only"}
    assert_served(hasty_sums, *segments(SHORT))


def test_an_op_that_needs_special_floats_is_checked_on_the_given_ones_alone(monkeypatch):
    """Its own argument is called `trials`, and autocast widens its tensor."""
    x = torch.arange(16.0)
    with pytest.warns(autotune.AutotuneWarning, match="on your values alone"), torch.autocast("cpu"):
        result = greatest_of_sorted.tune(x.bfloat16(), trials=5, _trials=1, progress=False)
    assert [trial.status for trial in result.trials] == ["ok"]
    assert greatest_of_sorted.tune(x, 5, progress=False).status == "cached"
    monkeypatch.setattr(prover, "check", None)
    assert_served(greatest_of_sorted, x, 5)


def test_a_fault_of_the_machine_is_no_reason_to_check_on_fewer_values(monkeypatch):
    on_event, faults = LocalExecutor._on_event, [Lost("machine", "its worker was stopped by SIGTERM")]

    def losing_the_first_job(self, pipeline, event):
        if not faults or isinstance(event, Done):
            on_event(self, pipeline, faults.pop() if faults else event)

    monkeypatch.setattr(LocalExecutor, "_on_event", losing_the_first_job)
    with pytest.raises(autotune.BuildError, match="stopped by SIGTERM"):
        hasty_sums.tune(*segments(SHORT), progress=False)


def test_aliased_and_updated_arguments_are_copied_as_they_are_for_every_run(cache):
    memory, top = torch.arange(13.0) + 1234.5, torch.tensor([2], dtype=torch.int32)
    stack, before, random_state = memory[1:], memory.clone(), torch.get_rng_state()
    result = push.tune(stack, top, stack[:8], progress=False)  # a second push would not fit
    assert outcomes(result) == {"up": "wrong", "down": "ok"}
    assert torch.equal(memory, before)
    assert (int(top), memory._version, top._version) == (2, 0, 0)
    assert torch.equal(torch.get_rng_state(), random_state)
    (message,) = {trial["message"] for trial in logged_trials(cache)} - {""}
    assert message.endswith("6 of 12 elements; the first is element 4")
    (failure,) = (trial for trial in result.trials if trial.message)
    assert failure.message.endswith("element 4 is 1235.5, not 1237.5")
    assert replace(failure, message="compare failed: 1.5e3 > 2").without_values().message == "compare failed: # > #"


def test_rows_are_tuned_and_benchmarked_on_the_tensors_that_they_name(tmp_path, cache):
    row = {"values_shape": [64], "offsets_shape": [5], "offsets_dtype": "int32"}
    rows = [row | {"label": name, "tensors": f"{name}.safetensors"} for name in ("long", "short")]
    for each, offsets in zip(rows, (LONG, SHORT), strict=True):
        save_file(dict(zip(("values", "offsets"), segments(offsets), strict=True)), tmp_path / each["tensors"])
    manifest = write_manifest(tmp_path, "segment_sums", row | {"label": "plain"}, *rows)
    plain, long, short = tune(manifest)
    assert (plain.status, long.config, short.status) == ("tuned", {"way": "fixed"}, "skipped")
    assert "other tensors of long-float32" in short.reason
    assert segment_sums.tune(*segments(LONG)).status == "cached"

    (checked,) = check(CheckOptions.given(manifests=manifest, match="long", device="cpu"), kept_pool()).results
    (failure,) = checked.failures
    assert failure.repeat.endswith(
        "(way='positive_only')(values=values, offsets=offsets)  # with your own values, offsets"
    )

    # Generated offsets are invalid, so nothing may judge the winner by them.
    assert [each.status for each in tune(manifest, match="plain")] == ["cached"]
    assert [each.status for each in verify(CacheOptions(), kept_pool()).reports] == ["skipped"]
    bench = Bench(entries(manifest), choose("cpu"), cache, TuningOptions())
    with kept_pool() as pool:
        bench.execute(pool, ["eager"], with_ceilings=False)
    assert [each.status for each in bench.results] == ["skipped", "measured", "measured"]
    assert [each.status for each in tune(manifest, match="plain", force=True)] == ["failed"]
    assert len(winner_files(cache)) == 1


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (segments(LONG), {"trails": 3}, autotune.ArgumentError, "no argument 'trails'; did you mean 'trials'"),
        (segments(LONG), {"trials": 0}, autotune.ArgumentError, "trials"),
        (segments(LONG)[:1], {}, autotune.ArgumentError, "missing a required argument: 'offsets'"),
        ((segments(LONG)[0], LONG), {}, autotune.ArgumentError, "offsets must be a tensor, not list"),
        (segments(LONG, device="meta"), {}, autotune.UnsupportedError, "this values: no template covers meta tensors"),
        ((torch.ones(64).to_sparse(), segments(LONG)[1]), {}, autotune.UnsupportedError, "sparse tensors"),
    ],
)
def test_a_bad_call_is_refused_before_any_search(cache, arguments, options, error, message):
    with pytest.raises(error, match=message):
        segment_sums.tune(*arguments, **options)
    assert not logged_trials(cache)


@pytest.mark.gpu
def test_a_cards_tensors_are_tuned_on():
    arguments = segments(LONG, device="cuda")
    assert outcomes(segment_sums.tune(*arguments)) == {"by_length": "ok", "fixed": "ok", "positive_only": "wrong"}
    assert_served(segment_sums, *arguments)


def test_whatever_needs_a_check_later_gets_it_on_the_values_of_the_call_at_hand(cache, monkeypatch):
    with pytest.raises(autotune.UnsupportedError, match="differs from the reference on the typical inputs"):
        hasty_sums(*segments(SHORT))  # generated offsets do not ascend, and these verdicts are stored
    assert hasty_sums.tune(*segments(SHORT), progress=False).config == {"way": "short_only"}
    (path,) = winner_files(cache)
    path.write_text(re.sub(r'"built_with": "\w+"', '"built_with": "anothercompiler"', path.read_text()))
    forget(cache, "trials")
    for proof in cache.glob("proofs/*/*.jsonl"):
        proof.write_text("".join(line for line in proof.open() if '"failure": null' not in line))

    assert_served(hasty_sums, *segments(LONG), source="default")  # the winner is wrong on these
    forget_plans()
    assert_served(hasty_sums.nowait, *segments(SHORT))
    assert_served(hasty_sums, *segments([0, 5, 9]), source="nearest")
    assert_served(hasty_sums.tuning, *segments([0, 5, 60]))

    forget_plans()
    monkeypatch.setattr(prover, "check", None)
    assert_served(hasty_sums, *segments(SHORT))
