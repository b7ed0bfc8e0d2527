"""Machines with no home to write in, an ASCII locale, no /tmp or no NVML."""

import os
import pwd
import sys
import tempfile
from unittest import mock

import pytest
from helpers import H100, cli, write_manifest

from autotune import ArgumentError, configure
from autotune.core import home
from autotune.workers import card


@pytest.fixture
def homeless(tmp_path, monkeypatch):
    """Gives the folder that stands in for the home."""
    monkeypatch.setattr(pwd, "getpwuid", mock.Mock(side_effect=KeyError))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    home._stand_in.cache_clear()
    with mock.patch.dict(os.environ, clear=True):
        yield tmp_path / f"autotune-home-{os.geteuid()}"
    home._stand_in.cache_clear()


@pytest.mark.parametrize("variables", [{}, {"HOME": os.devnull}], ids=["none", "unwritable"])
def test_caches_move_to_a_private_folder(variables, homeless):
    os.environ.update(variables)
    assert home.default_cache().parent == homeless
    assert homeless.stat().st_mode & 0o777 == 0o700
    home.let_tilelang_import()
    assert os.environ["TILELANG_CACHE_DIR"] == str(homeless / "tilelang")


def test_a_folder_that_others_can_write_to_is_not_trusted(homeless):
    homeless.mkdir()
    homeless.chmod(0o777)
    assert home.default_cache().parent not in (homeless, homeless.parent)


def test_a_read_only_cache_is_still_read(homeless, tmp_path, monkeypatch):
    os.environ["HOME"] = str(tmp_path)
    for folder in (".cache/tilelang-autotune", ".tilelang/cache"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert home.default_cache() == tmp_path / ".cache" / "tilelang-autotune"
    home.let_tilelang_import()
    assert os.environ["TILELANG_CACHE_DIR"] == f"{homeless}/tilelang:{tmp_path}/.tilelang/cache"


def test_a_usual_home_changes_nothing(homeless, tmp_path):
    os.environ["HOME"] = str(tmp_path)
    home.let_tilelang_import()
    assert not {"TILELANG_CACHE_DIR", "XDG_CACHE_HOME"} & os.environ.keys()
    assert not homeless.exists()


@pytest.mark.usefixtures("homeless")
def test_a_folder_in_a_missing_home_is_refused():
    with pytest.raises(ArgumentError, match="no such home"):
        configure(cache_dir="~/tuned")


def test_tuning_in_ascii_with_no_home(tmp_path):
    manifest = write_manifest(tmp_path, "sigmoid", {"input_shape": [64], "dtypes": ["float32"], "label": "größe"})
    machine = {"LC_ALL": "C", "PYTHONUTF8": "0", "HOME": os.devnull, "TMPDIR": str(tmp_path)}
    unset = {"XDG_CACHE_HOME": "", "AUTOTUNE_CACHE_DIR": ""}
    done = cli("tune", manifest, "--device", "cpu", "--trials", 1, "-k", "größe", **machine, **unset)
    assert done.returncode == 0, done.stderr
    assert done.stdout.isascii()
    assert "torch us" in done.stdout
    assert "set AUTOTUNE_CACHE_DIR" in done.stderr
    assert len([*tmp_path.glob("autotune-home-*/tilelang-autotune/winners/*/sigmoid/*.json")]) == 1


def test_a_cards_lock_goes_where_it_can(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_LOCK_DIR", str(tmp_path / "named"))
    with card.device_lock(H100) as lock:
        assert list((tmp_path / "named").iterdir()) == [lock.path]
    monkeypatch.delenv("AUTOTUNE_LOCK_DIR")
    monkeypatch.setattr(card, "_LOCK_FOLDERS", (tmp_path / "absent", tmp_path))
    with card.device_lock(H100) as lock:
        assert lock.path.parent == tmp_path
        assert not card.device_lock(H100).acquire(wait=False)


def test_a_card_with_no_nvml(monkeypatch):
    import pynvml

    monkeypatch.setattr(
        pynvml, "nvmlInit", mock.Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    )
    assert card.foreign_processes(H100, 0) == 0
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert card.foreign_processes(H100, 0) == 0
