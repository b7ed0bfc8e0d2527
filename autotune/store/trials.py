"""The durable record of a search: an append-only log with a line of JSON per trial."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from ..space import Config, config_key
from .files import FORMAT, parse_json, report_unusable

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
                trial = Trial(**parse_json(line))
                if not isinstance(trial.config, dict) or (trial.status == "ok") != isinstance(
                    trial.time_us, int | float
                ):
                    raise ValueError
                if not isinstance(trial.code, str):
                    raise TypeError
            except (ValueError, TypeError):
                report_unusable(self.path, "a line of it is torn or foreign; the other trials are kept")
            else:
                latest[config_key(trial.config)] = trial
        return list(latest.values())

    def append(self, trial: Trial) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        line = json.dumps({"format": FORMAT, **asdict(trial)}).encode() + b"\n"
        with open(self.path, "a+b", buffering=0) as log:
            if log.seek(0, os.SEEK_END) and os.pread(log.fileno(), 1, log.tell() - 1) != b"\n":
                line = b"\n" + line  # do not join a torn last line
            log.write(line)
