"""The durable record of a search: an append-only log with a line of JSON per trial."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..space import Config, config_key
from .files import FORMAT, checked, report_unusable

PASSING_FAULTS = ("timeout", "memory")
"""These may be the machine's fault and not the config's, so a later run tries again."""


@dataclass(frozen=True)
class Trial:
    config: Config
    status: str  # ok, build, wrong, error, crash, timeout or memory
    time_us: float | None = None
    message: str = ""
    code: str = ""  # the template's hash, TileLang's version, and the inputs that the row chose
    check: str = ""  # the reference's hash and the tolerances

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def from_json(cls, document: Any) -> Trial:
        """Raises ValueError for anything else."""
        try:
            trial = cls(**checked(document))
        except TypeError:
            raise ValueError("it has other fields than a trial") from None
        has_time = isinstance(trial.time_us, int | float)
        if not (isinstance(trial.config, dict) and isinstance(trial.code, str) and has_time == (trial.status == "ok")):
            raise ValueError("a field of it is wrong")
        return trial


class TrialLog:
    def __init__(self, cache_dir: Path, device: str, op: str, workload_key: str) -> None:
        self.path = cache_dir / "trials" / device / op / f"{workload_key}.jsonl"

    def read(self) -> list[Trial]:
        """The latest trial of each config."""
        try:
            lines = self.path.read_bytes().splitlines()
        except (FileNotFoundError, NotADirectoryError):
            return []
        latest: dict[str, Trial] = {}
        for line in filter(None, lines):
            try:
                trial = Trial.from_json(json.loads(line))
            except (ValueError, RecursionError):
                report_unusable(self.path, "a line of it is torn or foreign; the other trials are kept")
            else:
                latest[config_key(trial.config)] = trial
        return list(latest.values())

    def append(self, trial: Trial) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        line = json.dumps(trial.to_json()).encode() + b"\n"
        with open(self.path, "a+b", buffering=0) as log:
            if log.seek(0, os.SEEK_END) and os.pread(log.fileno(), 1, log.tell() - 1) != b"\n":
                line = b"\n" + line  # do not join a torn last line
            log.write(line)

    def merge(self, theirs: Iterable[Trial], is_current: Callable[[Trial], bool]) -> int:
        """Append what this log lacks, and give the number of trials added."""
        ours = {config_key(trial.config): trial for trial in self.read()}

        def is_news(trial: Trial) -> bool:
            known = ours.get(config_key(trial.config))
            if known is None:
                return True
            if known.code != trial.code:
                return is_current(trial) and not is_current(known)
            return known.status in PASSING_FAULTS and trial.status == "ok"

        news = [trial for trial in theirs if is_news(trial)]
        for trial in news:
            self.append(trial)
        return len(news)
