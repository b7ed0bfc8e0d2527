import fcntl
import json
import os
import time

from helpers import H100, SUPPORT

from autotune.core import versions
from autotune.store.files import Lock


def removed(cache, *flags):
    """Those of the files that a dry run names, which must be the ones that a real run then deletes."""
    before = cache.files()
    planned = {each["path"] for each in cache.json("prune", "--dry-run", *flags)["removed"]}
    assert cache.files() == before
    cache.run("prune", *flags)
    gone = before.keys() - cache.files().keys()
    assert gone == {path for path in planned if not path.endswith(".lock")}
    return gone


def kernels_of(cache, op):
    return [path for path in cache.folder.glob("binaries/*.json") if op in path.read_text()]


def edited_ops(folder):
    (folder / "edited.py").write_text((SUPPORT / "toy_ops.py").read_text().replace("T.sin(x", "T.cos(x"))
    return folder / "edited.py"


def test_only_what_can_never_be_used_goes(stocked):
    doomed = [f"binaries/{'a' * 32}.so", f"binaries/{'b' * 24}.json", "binaries/.abandoned.tmp"]
    for name in [*doomed, "binaries/.being-written.tmp", "binaries/notes.json", "binaries/mine.so"]:
        (stocked.folder / name).write_text("{")
    os.utime(stocked.folder / doomed[2], (time.time() - 3600,) * 2)
    stocked.add_for(H100, program="older")
    with Lock(stocked.folder / "locks" / f"{'c' * 24}.lock") as held:
        assert removed(stocked) == set(doomed)
        assert {path.name for path in stocked.folder.glob("locks/*")} == {held.path.name, "binaries.lock"}


def test_a_damaged_library_takes_its_descriptors_with_it(stocked):
    (descriptor,) = kernels_of(stocked, "accumulate")
    library = descriptor.with_name(json.loads(descriptor.read_text())["library"])
    library.write_bytes(library.read_bytes()[:100])
    proofs = {name for name in stocked.files() if name.startswith(f"proofs/{descriptor.stem}/")}
    assert removed(stocked) == {f"binaries/{descriptor.name}", f"binaries/{library.name}", *proofs}


def test_after_an_edit_binaries_go_and_the_winner_stays_as_a_hint_unless_asked(stocked, tmp_path):
    flags = ("--import", edited_ops(tmp_path))
    stocked.edit(origin=str(flags[1]))
    assert removed(stocked, *flags) == set()
    assert {name.partition("/")[0] for name in removed(stocked, "--unused", *flags)} == {"binaries", "proofs"}
    assert (len(kernels_of(stocked, "scaled_sine")), len(kernels_of(stocked, "accumulate"))) == (0, 1)
    assert {name.split("/")[0] + " " + name.split("/")[2] for name in removed(stocked, "--stale", *flags)} == {
        "winners scaled_sine",
        "trials scaled_sine",
    }


def test_binaries_of_another_tilelang_go(stocked, monkeypatch):
    monkeypatch.setattr(versions, "version_of", lambda name: "9.9")
    built = {name for name in stocked.files() if name.startswith(("binaries/", "proofs/"))}
    assert removed(stocked) == built != set()


def test_unused_keeps_the_winners_kernel_and_everything_while_a_tuner_runs(stocked):
    assert len(kernels_of(stocked, "scaled_sine")) == 2
    with Lock(stocked.folder / "locks" / f"device-{'c' * 24}.lock"):
        assert removed(stocked, "--unused") == set()
    removed(stocked, "--unused")
    assert len(kernels_of(stocked, "scaled_sine")) == 1
    assert [each["built"] for each in stocked.json("list")["workloads"]] == [True, True]


def test_an_unknown_op_and_a_later_format_go_only_when_named(stocked, forget_op):
    forget_op()
    stocked.edit(program="older")
    stocked.edit("accumulate", format=2)
    for path in [*kernels_of(stocked, "accumulate"), *stocked.folder.glob("trials/*/accumulate/*")]:
        path.write_text('{"format": 2}')
    assert removed(stocked, "--stale", "--unused") == set()
    removed(stocked, "--all", "--op", "scaled_sine")
    assert not any(
        "scaled_sine" in name or b'"scaled_sine' in text for name, text in stocked.files().items() if ".json" in name
    )
    assert stocked.statuses("list") == ["later"]
    removed(stocked, "--all", "--device", "cpu")
    assert stocked.statuses("list") == []


def test_a_lock_still_excludes_after_its_file_was_deleted(tmp_path, monkeypatch):
    """A process that had opened the file before its holder deleted it must not lock the dead file."""
    late, flock = Lock(tmp_path / "a.lock"), fcntl.flock

    def after_a_prune(descriptor, mode):
        monkeypatch.setattr(fcntl, "flock", flock)
        late.path.unlink()
        flock(descriptor, mode)

    monkeypatch.setattr(fcntl, "flock", after_a_prune)
    with late:
        assert not Lock(late.path).acquire(wait=False)
