import json
from dataclasses import replace

import pytest
from helpers import H100, ROOT, entries, write_manifest
from in_process import run
from stored_winners import store_winner

from autotune.commands.report import finalists
from autotune.store.winners import Winner
from autotune.tuning import finals

SHIPPED = sorted((ROOT / "cache").glob("*/*/*.json"))


def read(path):
    return Winner.from_json(json.loads(path.read_text()))


def timed(config, time_us, reach=0.01):
    return {"config": config, "time_us": time_us, "interval_us": [time_us - reach, time_us + reach]}


def test_each_shipped_winner_that_is_not_the_fastest_has_a_reason():
    for winner in map(read, SHIPPED):
        why = finalists.why_not_fastest(winner, None)
        judged = [finalists.judged_us(winner, each) for each in (winner.finalist(winner.config), *winner.finalists)]
        assert (why is None) == (judged[0] == min(judged))  # a range of sizes goes by its middle too
        assert why is None or "one call at a time" in why or "the winner before" in why


@pytest.mark.parametrize(
    ("ranking", "default_us", "reason"),
    [
        ([("won", 10), ("other", 9)], None, "1.00 µs behind the fastest finalist in a run of calls"),
        ([("other", 9.99), ("won", 10)], None, "but it was the winner before"),
        ([("other", 9), ("won", 10)], 9, "but the faster one is the default config"),
        ([("other", 9.99), ("won", 10)], 9.99, "Either it was the winner before"),
        ([("other", 9), ("won", 10)], None, "does not show why"),
    ],
)
def test_the_reason_follows_from_the_order_and_the_intervals(ranking, default_us, reason):
    ranked = [timed({"name": name}, time_us) for name, time_us in ranking]
    winner = replace(read(SHIPPED[0]), config={"name": "won"}, finalists=ranked, default_us=default_us)
    assert reason in finalists.why_not_fastest(winner, None)


def test_a_ranges_winner_gives_its_sizes_and_lends_no_row_its_time(tmp_path, cache):
    assert finalists.AS_GOOD == finals._AS_GOOD
    manifest = write_manifest(
        tmp_path, "row_sums", *({"x_shape": [n, 8]} for n in (70, 100, 200)), imports=["toy_ops.py"]
    )
    first, _, second = (replace(each, workload=each.workload.ranged()) for each in entries(manifest))
    for entry in (first, second):
        store_winner(cache, entry, H100, {"chunk": 4})
    (path,) = cache.glob(f"winners/*/*/{second.workload.key}.json")
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"finalists": [timed({"chunk": 16}, 9.9, 0.2), *stored["finalists"]]}))

    low, high = run("show", "--op", "row_sums", "--json").workloads
    assert (low["id"], high["id"]) == ("70x8-float32-rows-65..128", "200x8-float32-rows-129..256")
    assert low["notes"] == ["Its times are at rows=70, and it is the winner for rows from 65 to 128."]
    assert "but it is within 3% of the best, and had won a neighbouring range" in high["notes"][1]
    run("report", manifest, "-o", tmp_path / "r.html")
    content = (
        (tmp_path / "r.html").read_text("utf-8").partition('type="application/json">')[2].partition("</script>")[0]
    )
    assert [each["time"] for each in json.loads(content)["devices"][0]["workloads"]] == [10, None, 10]


@pytest.mark.parametrize(
    ("size", "ranking", "reason"),
    [
        (128, [("won", 10, 8), ("other", 9, 12)], None),
        (128, [("won", 10, 11), ("other", 8, 12)], "two sizes, the winner is 0.500 µs behind the fastest finalist in"),
        (128, [("other", 11, 6), ("won", 10, 9)], "1.00 µs behind the fastest finalist, but it was the winner before"),
        (66, [("won", 10, 10), ("other", 9, None)], None),  # which is charged 9 * 95 / 66 in the middle
    ],
)
def test_a_ranges_fastest_finalist_is_that_of_the_mean(size, ranking, reason):
    ranked = [timed({"name": name}, time_us) | {"between_us": between} for name, time_us, between in ranking]
    sized = {"workload": {"tensors": {"x": {"shape": ["rows"]}}}, "row": {"x_shape": [size]}}
    why = finalists.why_not_fastest(replace(read(SHIPPED[0]), config={"name": "won"}, finalists=ranked, **sized), None)
    assert reason in why if reason else why is None
