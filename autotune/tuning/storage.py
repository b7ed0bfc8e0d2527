"""`--storage`: a copy of each workload's trials in an Optuna storage, which a team shares."""

from __future__ import annotations

import importlib.util
import os
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

import optuna
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend

from ..core.errors import ArgumentError, warn_once
from ..core.space import config_key
from ..core.workload import digest
from ..manifest.rows import as_row
from ..search import Observation
from ..search.optuna_trials import Parameters, add_trials, quiet
from ..store.trials import Trial
from .history import History
from .passwords import masked
from .target import Target

_CONNECT_SECONDS = 10
# The extra installs psycopg 3, which only SQLAlchemy 2.1 takes by default.
_POSTGRES = "postgresql+psycopg://" if importlib.util.find_spec("psycopg") else "postgresql://"


class SharedStorage:
    """The log of trials stays the record, so a storage that fails in mid-run costs only a warning."""

    def __init__(self, storage: str | os.PathLike[str] | BaseStorage) -> None:
        self._url = os.fspath(storage) if isinstance(storage, str | os.PathLike) else ""
        self._broken = False
        if not (self._url or isinstance(storage, BaseStorage)):
            raise ArgumentError("storage must be a database URL, the path of a journal file, or an Optuna storage")
        try:
            with quiet():
                self._storage = storage if isinstance(storage, BaseStorage) else _connect(self._url)
        except Exception as error:
            # Not chained: a driver's error may quote the URL.
            raise ArgumentError(f"cannot open the storage: {self._cause(error)}") from None

    def exchange(self, target: Target, takes: bool) -> None:
        """Adds the log's trials to the study. `takes` also adds the study's to the log, which needs its lock."""
        if self._broken:
            return
        try:
            with quiet():
                self._exchange(target, takes)
        except Exception as error:
            self._broken = True
            warn_once(f"the storage failed, and gets this run's trials in the next run: {self._cause(error)}")

    def _exchange(self, target: Target, takes: bool) -> None:
        name, row = study_name(target), as_row(target.workload)
        study = optuna.create_study(storage=self._storage, study_name=name, direction="minimize", load_if_exists=True)
        if "row" not in study.user_attrs:
            study.set_user_attr("row", row)
        known = set(map(_identity, _trials_in(study)))
        news = [trial for trial in History(target).current if _identity(trial) not in known]
        parameters = Parameters(target.space, [trial.config for trial in news])
        observed = ((Observation(trial.config, trial.time_us), trial.to_json()) for trial in news)
        add_trials(study, [parameters.finished_trial(each, autotune=record) for each, record in observed])
        if takes:
            # An edit may leave most programs alone, so the workload's other studies may hold trials of today's too.
            names = [
                each for each in self._names if each.rpartition("/")[0] == name.rpartition("/")[0] and each != name
            ]
            others = (optuna.load_study(study_name=each, storage=self._storage) for each in names)
            alike = [each for each in others if digest(each.user_attrs.get("row")) == digest(row)]
            target.task.log.merge(trial for each in (*alike, study) for trial in _trials_in(each))

    @cached_property
    def _names(self) -> list[str]:
        return optuna.get_all_study_names(self._storage)

    def _cause(self, error: BaseException) -> str:
        while error.__cause__ is not None:
            error = error.__cause__
        if isinstance(error, ImportError):
            extra = " (the extra [postgres] has PostgreSQL's)" if self._url.startswith("postgres") else ""
            return f"its driver is not installed{extra}: {error}"
        return masked(" ".join(str(error).split())[:500], self._url)


def study_name(target: Target) -> str:
    """The same in every manifest. It changes with the default config's program, whose earlier times would mislead."""
    first = next(iter(target.workload.present.values()))
    program = target.default is not None and target.program_of(target.default)
    code = digest([target.workload.key, program, target.task.timed_on])[:12]
    return f"{target.op.name}/{'x'.join(map(str, first.shape))}-{first.dtype}/{target.device.name}/{code}"


def _trials_in(study: optuna.Study) -> list[Trial]:
    trials = []
    for stored in study.get_trials(deepcopy=False):
        with suppress(ValueError):  # someone added it by hand, or with a later release
            trials.append(Trial.from_json(stored.user_attrs.get("autotune")))
    return trials


def _identity(trial: Trial) -> tuple[str, str, str, str]:
    return config_key(trial.config), trial.code, trial.status, trial.check


def _connect(url: str) -> BaseStorage:
    from sqlalchemy import make_url
    from sqlalchemy.exc import SQLAlchemyError

    if not re.search(r"[:@=]", url):
        return JournalStorage(JournalFileBackend(url))
    if url.partition("?")[0].count("@") > 1 or re.search(r"\s.*@", url):
        # A part of the password would be taken for the host, and be shown as that.
        raise ValueError("write an @ in its user name or password as %40, and a space as %20")
    try:
        make_url(url)
    except (ValueError, SQLAlchemyError):  # its message may quote a password that was taken for the port
        raise ValueError("it is no URL such as postgresql://user@host/database, and no plain path") from None
    options: dict[str, Any] = {"pool_pre_ping": True}
    if url.startswith(("postgres", "mysql")) and "connect_timeout" not in url:
        options["connect_args"] = {"connect_timeout": _CONNECT_SECONDS}
    return RDBStorage(re.sub(r"^postgres(ql)?://", _POSTGRES, url), engine_kwargs=options)
