"""Locks and shared folders, under other umasks, users and file systems."""

import errno
import fcntl
import os
import stat

import pytest

from autotune.store.files import Lock, append_line, write_atomically

pytestmark = pytest.mark.quick


@pytest.fixture
def strict_umask():
    previous = os.umask(0o077)
    yield
    os.umask(previous)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.usefixtures("strict_umask")
@pytest.mark.parametrize(
    ("cache", "folders", "files"),
    [(0o777, 0o777, 0o666), (0o770, 0o770, 0o660), (0o755, 0o700, 0o600), (0o1777, 0o700, 0o600)],
    ids=oct,
)
def test_a_cache_is_as_shared_as_its_folder(cache, folders, files, tmp_path):
    tmp_path.chmod(cache)
    with Lock(tmp_path / "locks" / "a.lock") as lock:
        assert (mode(lock.path.parent), mode(lock.path)) == (cache, 0o666)
    winner, log = tmp_path / "winners" / "card" / "a.json", tmp_path / "trials" / "a.jsonl"
    write_atomically(winner, b"{}")
    append_line(log, b"{}")
    assert [*map(mode, (winner.parents[1], winner.parent, winner, log))] == [folders, folders, files, files]
    write_atomically(tmp_path / "results.md", b"", in_cache=False)
    assert mode(tmp_path / "results.md") == 0o600


def test_a_line_does_not_join_a_torn_one(tmp_path):
    (tmp_path / "log").write_bytes(b"tor")
    append_line(tmp_path / "log", b"one")
    append_line(tmp_path / "log", b"two")
    assert (tmp_path / "log").read_bytes() == b"tor\none\ntwo\n"


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_flock(number, tmp_path, monkeypatch):
    path = tmp_path / "a.lock"
    monkeypatch.setattr(fcntl, "flock", failing(number))
    with Lock(path, shared=True), Lock(path, shared=True):
        assert not Lock(path).acquire(wait=False)
    with Lock(path):
        monkeypatch.setattr(fcntl, "fcntl", failing(number))
        assert Lock(path).acquire(wait=False)


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS])
def test_a_lock_that_cannot_be_opened_stops_nobody(number, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", failing(number))
        assert Lock(tmp_path / "a.lock").acquire(wait=False)


def test_a_link_in_place_of_a_lock_is_not_followed(tmp_path):
    (tmp_path / "private").touch(0o600)
    (tmp_path / "a.lock").symlink_to(tmp_path / "private")
    with Lock(tmp_path / "a.lock"):
        assert mode(tmp_path / "private") == 0o600
