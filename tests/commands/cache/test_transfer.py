import gzip
import io
import json
import shutil
import tarfile
import threading
import time

import pytest
from helpers import H100, logged_trials

from autotune.store.files import Lock
from autotune.store.trials import TrialLog

WINNER = f"winners/card-1sm/scaled_sine/{'a' * 24}.json"


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "cache.tar.gz"


def test_a_round_trip_moves_winners_and_trials_but_no_binary_unless_asked(stocked, archive):
    assert stocked.statuses("export", archive) == ["exported"] * 2
    target = stocked.copy("target", empty=True)
    done = target.run("import", archive)
    assert ("2 added" in done.out, "--binaries" in done.err) == (True, True)
    assert target.files() == {
        name: text for name, text in stocked.files().items() if name.startswith(("winners", "trials"))
    }

    again = target.json("import", archive, "--binaries")
    assert ([each["status"] for each in again["workloads"]], again["trials"]) == (["kept"] * 2, 0)
    assert [each["built"] for each in target.json("list")["workloads"]] == [True, True]


def test_both_ends_select(stocked, archive):
    stocked.add_for(H100)
    assert stocked.statuses("export", archive, "--op", "scaled_sine") == ["exported"] * 2
    target = stocked.copy("target", empty=True)
    target.run("import", archive, "--device", "cuda", "--binaries")
    assert list(target.files()) == [f"winners/h100-132sm/scaled_sine/{stocked.winner().name}"]


@pytest.mark.parametrize(
    ("ours", "theirs", "known", "status"),
    [
        ({"time_us": 2}, {"time_us": 1}, True, "replaced"),
        ({"time_us": 1}, {"time_us": 2}, True, "kept"),
        ({"time_us": 2}, {"time_us": 1, "program": "older"}, True, "kept"),
        ({"time_us": 2}, {"time_us": 1, "versions": {"tilelang": "0.0"}}, True, "kept"),
        ({"time_us": 2}, {"time_us": 1, "tolerances": {"out": [1, 1, 1]}}, True, "kept"),
        ({"time_us": 1, "program": "older"}, {"time_us": 2}, True, "replaced"),
        ({"time_us": 2, "format": 2}, {"time_us": 1}, True, "kept"),
        ({"time_us": 2}, {"time_us": 1, "format": 2}, True, "skipped"),
        ({"time_us": 2}, {"time_us": 1}, False, "replaced"),
        ({"time_us": 2}, {"time_us": 1, "program": "older"}, False, "added"),
        ({"time_us": 2}, {"time_us": 1, "versions": {"tilelang": "0.0"}}, False, "kept"),
    ],
)
def test_the_faster_stays_but_a_stale_winner_never_displaces_a_current_one(
    stocked, archive, forget_op, ours, theirs, known, status
):
    source = stocked.copy("source")
    source.edit(**theirs)
    source.run("export", archive, "--op", "scaled_sine")
    stocked.edit(**ours)
    if not known:
        forget_op()
    assert stocked.statuses("import", archive) == [status]
    stored = [json.loads(path.read_text())["time_us"] for path in stocked.folder.glob("winners/*/scaled_sine/*.json")]
    assert sorted(stored) == {"replaced": [theirs["time_us"]], "added": [1, 2]}.get(status, [ours["time_us"]])


def test_an_import_neither_hides_a_faster_shipped_winner_nor_brings_back_a_rejected_one(stocked, shipped, archive):
    stocked.run("export", archive)
    stocked.edit(time_us=1e-3)
    shutil.copytree(stocked.winner().parent, shipped.joinpath(*stocked.winner().parts[-3:-1]))
    stocked.winner().unlink()
    stocked.winner("accumulate").rename(stocked.winner("accumulate").with_suffix(".rejected"))
    assert stocked.statuses("import", archive) == ["skipped", "kept"]
    assert list(stocked.folder.glob("winners/*/*/*.json")) == []


def test_logs_merge_and_a_stale_trial_hides_no_current_one(stocked, archive):
    source = stocked.copy("source")
    (log,) = source.folder.glob("trials/*/scaled_sine/*.jsonl")
    first, second = map(json.loads, log.read_text().splitlines())
    new = second | {"config": {"block": 32, "laps": 1}}
    log.write_text("".join(json.dumps(each) + "\n" for each in (first | {"code": "older"}, second, new)) + '{"torn')
    source.run("export", archive)
    before = logged_trials(stocked.folder)
    assert stocked.json("import", archive)["trials"] == 2
    assert logged_trials(stocked.folder) == [*before, first | {"code": "older"}, new]
    kept = TrialLog(stocked.folder, *log.parts[-3:-1], log.stem).read()
    assert [trial.code for trial in kept if trial.config == first["config"]] == [first["code"], "older"]


def test_an_import_waits_for_a_tuner_and_then_meets_its_winner(stocked, archive):
    stocked.edit(time_us=2)
    stocked.run("export", archive, "--op", "scaled_sine")
    stocked.edit(time_us=3)
    lock = Lock(stocked.folder / "locks" / f"{stocked.winner().parts[-3]}-{stocked.winner().stem}.lock")
    lock.acquire()

    def tuner():
        time.sleep(0.5)
        stocked.edit(time_us=1)
        lock.release()

    thread = threading.Thread(target=tuner)
    thread.start()
    assert stocked.statuses("import", archive) == ["kept"]
    thread.join()
    assert stocked.read()["time_us"] == 1


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("../outside.json", {}, "leaves the cache folder"),
        ("winners/../../outside.json", {}, "leaves the cache folder"),
        ("{folder}/outside.json", {}, "leaves the cache folder"),
        ("winners/card-1sm", {"type": tarfile.SYMTYPE, "linkname": ".."}, "is a link"),
        (WINNER, {"type": tarfile.LNKTYPE, "linkname": "outside.json"}, "is a link"),
        (WINNER, {"type": tarfile.FIFOTYPE}, "no plain file"),
        (WINNER, {"size": 2 << 20}, "is too large"),
        (WINNER, {"pax_headers": {"comment": "x" * (5 << 20)}}, "a header is too large"),
    ],
)
def test_one_bad_member_refuses_the_archive_before_anything_is_written(stocked, archive, tmp_path, name, fields, cause):
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(stocked.folder / "winners", "winners")
        member = tarfile.TarInfo(name.format(folder=tmp_path))
        for field, value in fields.items():
            setattr(member, field, value)
        tar.addfile(member, io.BytesIO(bytes(member.size)))
    before = set(tmp_path.rglob("*"))
    assert cause in stocked.copy("target", empty=True).run("import", archive, "--binaries", status=2).err
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole[:-8] + bytes(8),
        lambda _: b"text",
        lambda _: gzip.compress(b"text"),
    ],
    ids=["truncated", "checksum", "text", "no tar"],
)
def test_a_damaged_archive_imports_nothing(stocked, archive, damage):
    stocked.run("export", archive)
    archive.write_bytes(damage(archive.read_bytes()))
    target = stocked.copy("target", empty=True)
    assert "is not a whole archive" in target.run("import", archive, status=2).err
    assert not target.folder.exists()


def test_a_damaged_winner_fails_alone(stocked, archive):
    stocked.edit(time_us=-1)
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(stocked.folder, ".")
    assert stocked.copy("target", empty=True).statuses("import", archive, status=1) == ["added", "failed"]


def test_export_replaces_only_an_export(stocked, archive):
    assert stocked.statuses("export", archive) == stocked.statuses("export", archive)
    archive.write_text("my notes")
    assert "is not an exported cache" in stocked.run("export", archive, status=2).err
    assert "nothing to export" in stocked.run("export", archive, "--device", "cuda", status=2).err
    assert archive.read_text() == "my notes"
