"""`--storage`: studies that a team shares."""

import json
import os
import socket
import tempfile
import uuid
from pathlib import Path
from unittest.mock import Mock

import optuna
import pytest
import sqlalchemy
from helpers import cli, logged_trials, tune, write_manifest

import autotune
from autotune.tuning.passwords import masked


def manifest(folder, blocks=(8, 32)):
    space = {"block": list(blocks), "laps": [1, 20]}
    return write_manifest(folder, "scaled_sine", {"x_shape": [4096]}, imports=["toy_ops.py"], space=space)


def only_study(storage):
    (name,) = optuna.get_all_study_names(storage)
    return optuna.load_study(study_name=name, storage=storage)


@pytest.fixture
def postgres():
    """The URL of a new database."""
    if not (server := os.environ.get("AUTOTUNE_TEST_POSTGRES")):
        pytest.skip("needs a PostgreSQL server: set AUTOTUNE_TEST_POSTGRES to its URL, with a password")
    name, engine = f"test_{uuid.uuid4().hex}", sqlalchemy.create_engine(server, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
        yield engine.url.set(database=name)
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


def test_a_team_shares_trials_in_postgres_and_its_password_is_written_nowhere(postgres, tmp_path):
    url, flags = postgres.render_as_string(hide_password=False), ("--device", "cpu", "--threads", "1", "--json")
    with tempfile.TemporaryDirectory() as ray:
        first = cli(
            "tune", manifest(tmp_path), *flags, "--cache-dir", tmp_path / "a", "--storage", url, "--ray", "local",
            RAY_TMPDIR=ray,
        )  # fmt: skip
        logs = [path.read_bytes() for path in Path(ray).rglob("*") if path.is_file()]
    wider = manifest(tmp_path, blocks=(8, 32, 128))
    second = cli("tune", wider, *flags, "--cache-dir", tmp_path / "b", AUTOTUNE_STORAGE=url)
    assert [first.returncode, second.returncode] == [0, 0], first.stderr + second.stderr
    assert [json.loads(done.stdout)["workloads"][0]["trials_run"] for done in (first, second)] == [4, 2]
    study = only_study(url)
    assert (len(study.trials), study.best_params["laps"], study.user_attrs["row"]["x_shape"]) == (6, 1, [4096])

    wrong = postgres.set(password=f"{postgres.password}x").render_as_string(hide_password=False)
    refused = cli("tune", wider, "--storage", wrong)
    assert (refused.returncode, "password authentication failed" in refused.stderr) == (2, True)
    report = cli("report", "--cache-dir", tmp_path / "b", "-o", tmp_path / "report.html")
    assert (report.returncode, any(logs)) == (0, True)
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    printed = [(done.stdout + done.stderr).encode() for done in (first, second, refused)]
    for password in (postgres.password, url.rpartition("@")[0].rpartition(":")[2]):
        assert not any(password.encode() in content for content in (*logs, *written, *printed))


def test_earlier_trials_join_a_study_once_and_a_newcomer_only_runs_the_finals(tmp_path, cache):
    tune(manifest(tmp_path))
    url = f"sqlite:///{tmp_path}/studies.db"
    for _ in range(2):
        assert tune(manifest(tmp_path), storage=url)[0].status == "cached"
    study = only_study(url)
    assert [each.value for each in study.trials] == [trial["time_us"] for trial in logged_trials(cache)]

    study.add_trial(optuna.trial.create_trial(value=0.001))  # from the dashboard, say
    (result,) = tune(manifest(tmp_path), storage=url, cache_dir=tmp_path / "new")
    assert (result.status, result.trials_run, result.config["laps"]) == ("tuned", 0, 1)
    assert (len(study.trials), logged_trials(tmp_path / "new")) == (5, logged_trials(cache))

    tune(manifest(tmp_path), storage=tmp_path / "studies.log")
    journal = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(f"{tmp_path}/studies.log"))
    assert len(only_study(journal).trials) == 4


def test_a_storage_that_fails_in_mid_run_costs_one_warning(tmp_path, cache):
    storage = optuna.storages.InMemoryStorage()
    storage.create_new_trial = Mock(side_effect=OSError("the server has gone"))
    with pytest.warns(autotune.AutotuneWarning, match="the storage failed.*the server has gone"):
        (result,) = tune(manifest(tmp_path), storage=storage, trials=2)
    assert (result.status, len(logged_trials(cache))) == ("tuned", 2)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/db", "Connection refused"),
        ("postgres://me@127.0.0.1:{port}/db?password=hunter2", "Connection refused"),
        ("postgresql://me:a@hunter2@127.0.0.1:{port}/db", "as %40"),
        ("postgresql://me:hunter2/db", "no URL"),
        ("postgresql:/me:hunter2@127.0.0.1:{port}/db", "no URL"),
        ("password=hunter2", "no URL"),
        ("postgresql+pg8000://me:hunter2@127.0.0.1:{port}/db", "driver is not installed"),
        ("nosuch://me:hunter2@127.0.0.1:{port}/db", "nosuch"),
    ],
)
def test_a_bad_storage_is_refused_without_its_password(url, cause, tmp_path):
    with socket.socket() as unused, pytest.raises(autotune.ArgumentError, match=cause) as refusal:  # noqa: PT012
        unused.bind(("127.0.0.1", 0))
        tune(manifest(tmp_path), storage=url.format(port=unused.getsockname()[1]))
    assert "hunter2" not in str(refusal.value)
    assert (refusal.value.__cause__, refusal.value.__suppress_context__) == (None, True)


def test_a_password_is_masked_escaped_or_not():
    assert masked("no p@ss or p%40ss", "mysql://me:p%40ss@host/db") == "no *** or ***"
    assert masked("tune --storage=a://me:x:y@h/d --ray h:1") == "tune --storage=a://me:***@h/d --ray h:1"
    assert masked("a://h/d?sslmode=require&password=x&y=1") == "a://h/d?sslmode=require&password=***&y=1"
