"""The durable record of a search: an append-only log with a line of JSON per trial."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..core.space import Config, config_key
from ..core.text import headline
from ..core.versions import version_of
from ..core.workload import digest
from .files import FORMAT, append_line, checked, report_unusable

PASSING_FAULTS = ("timeout", "memory", "machine")
"""These may be the machine's fault and not the config's, so a later run tries again."""
VERDICTS = ("wrong", "error", "crash")
"""These show that a binary must not serve the workload."""

NO_PROGRAM, UNTRACED = "none", "unknown"
"""In place of a program: the template raised; or it hung or crashed, and so must not be traced outside a worker."""
_GIVEN = "tensors:"
_ELEMENT = re.compile(r"(element \d+) is \S+, not \S+")
_OWN_WORDS = re.compile(r"(\w failed[\w -]*: )(.*)", re.DOTALL)  # of a user's function that compares results


def code_of(program: str, inputs: str | None) -> str:
    """What a trial is valid for."""
    return f"program:{program}/{version_of('tilelang')}/{inputs or ''}"


def name_of_given(values: str, kept: str) -> str:
    """Stands in a trial's `code` where a generator's name would. `values` is the digest of a user's own tensors."""
    return f"{_GIVEN}{values}:{kept}"


def check_of(reference: str, tolerances: Mapping[str, Sequence[float]]) -> str:
    return digest([reference, tolerances])


@dataclass(frozen=True)
class Trial:
    config: Config
    status: str  # ok, build, wrong, error, crash, timeout, memory or machine
    time_us: float | None = None
    message: str = ""
    code: str = ""  # the program, TileLang's version, and the inputs that the row chose
    check: str = ""  # a hash of the reference and the tolerances
    built_with: str | None = None  # of the binary, if it came to one
    features: dict[str, float] = field(default_factory=dict)  # what its program takes of a card
    is_twin: bool = False  # it has the result of an earlier trial of the same program, and did not run itself

    @property
    def is_free(self) -> bool:
        """Whether it spared the device: as a twin, or since its features show that it cannot launch."""
        return self.is_twin or (self.status == "build" and bool(self.features))

    @property
    def program(self) -> str | None:
        """None for a trial that names only a hash of its template's source."""
        return self.code.removeprefix("program:").partition("/")[0] if self.code.startswith("program:") else None

    @property
    def given(self) -> str | None:
        """The `name_of_given` of the tensors that it ran on, unless those were generated."""
        inputs = self.code.rpartition("/")[2]
        return inputs if inputs.startswith(_GIVEN) else None

    def without_values(self) -> Trial:
        """The elements of a result that its message quotes may be the user's data."""
        if not self.given or self.built_with is None:
            return self
        message = _OWN_WORDS.sub(lambda found: found[1] + re.sub(r"\d[\d.e+-]*", "#", found[2]), self.message)
        message = message if self.status == "wrong" else headline(message)  # an error's details may hold anything
        return replace(self, message=_ELEMENT.sub(r"the first is \1", message))

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in asdict(self).items() if value or name not in ("features", "is_twin")}
        return {"format": FORMAT, **fields}

    @classmethod
    def from_json(cls, document: Any) -> Trial:
        """Raises ValueError for anything else."""
        try:
            trial = cls(**checked(document))
        except TypeError:
            raise ValueError("it has other fields than a trial") from None
        has_time = isinstance(trial.time_us, int | float)
        has_features = isinstance(trial.features, dict) and all(
            type(each) in (int, float) for each in trial.features.values()
        )
        if not (
            has_features
            and isinstance(trial.config, dict)
            and isinstance(trial.code, str)
            and has_time == (trial.status == "ok")
        ):
            raise ValueError("a field of it is wrong")
        return trial


class TrialLog:
    def __init__(self, cache_dir: Path, device: str, op: str, workload_key: str) -> None:
        self.path = cache_dir / "trials" / device / op / f"{workload_key}.jsonl"

    def read(self) -> list[Trial]:
        """The latest trial of each config and program, in the order in which they ran."""
        try:
            lines = self.path.read_bytes().splitlines()
        except (FileNotFoundError, NotADirectoryError):
            return []
        latest: dict[tuple[str, str], Trial] = {}
        for line in filter(None, lines):
            try:
                trial = Trial.from_json(json.loads(line))
            except (ValueError, RecursionError):
                report_unusable(self.path, "a line of it is torn or foreign; the other trials are kept")
            else:
                latest.pop(_name(trial), None)
                latest[_name(trial)] = trial
        return list(latest.values())

    def append(self, trial: Trial) -> None:
        if trial.status != "machine":  # that says nothing about a config, and would hide what is known of it
            append_line(self.path, json.dumps(trial.without_values().to_json()).encode())

    def merge(self, theirs: Iterable[Trial]) -> int:
        """Append what this log lacks, and give the number of trials added."""
        ours = {_name(trial): trial for trial in self.read()}

        def is_news(trial: Trial) -> bool:
            known = ours.get(_name(trial))
            return known is None or (known.status in PASSING_FAULTS and trial.status == "ok")

        news = list(filter(is_news, {_name(trial): trial for trial in theirs}.values()))
        for trial in news:
            self.append(trial)
        return len(news)


def by_config(trials: Iterable[Trial]) -> dict[str, Trial]:
    """The last trial of each."""
    return {config_key(trial.config): trial for trial in trials}


def standing_failures(trials: Iterable[Trial]) -> list[Trial]:
    """The verdicts, less those of programs that have since passed on a user's own tensors.

    The inputs on which those failed may have been invalid for the op.
    """
    failures: list[Trial] = []
    for trial in trials:
        if trial.status in VERDICTS:
            failures.append(trial)
        elif trial.status == "ok" and trial.given:
            failures = [each for each in failures if (each.config, each.program) != (trial.config, trial.program)]
    return failures


def _name(trial: Trial) -> tuple[str, str]:
    return config_key(trial.config), trial.code
