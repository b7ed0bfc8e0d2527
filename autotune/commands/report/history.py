"""What a workload's trial log says: the search's progress, which knobs mattered, and what failed."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...core.text import describe_config, headline
from ...definition.op import STRATEGY
from ...store.files import parse_json, report_unusable
from ...store.trials import Trial, by_config, standing_failures
from ...store.winners import SHORT, Winner

_FEWEST_TO_RANK = 6
_LONGEST_MESSAGE = 2000


def read_trials(path: Path, winner: Winner | None) -> list[Trial]:
    """In the order that they ran, and of each config one program: that of the winner's search, or else the last."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        report_unusable(path, error.strerror)
        return []
    trials = []
    for line in filter(None, lines):
        try:
            trials.append(_trial(line))
        except (ValueError, TypeError):
            report_unusable(path, "a line of it is torn or foreign; the other trials are kept")
    if winner:  # times on other tensors are no part of its search, but a failure on them may have barred a config
        barred = [trial for trial in standing_failures(trials) if trial.given]
        trials = [trial for trial in trials if trial.given == winner.given or trial in barred]
    programs = set(str(winner.search.get("programs", "")).split()) if winner else set()
    if searched := [trial for trial in trials if (trial.program or "")[:SHORT] in programs]:
        return list(by_config(searched).values())
    codes = {_strategy(trial): trial.code for trial in trials}
    return list(by_config(trial for trial in trials if trial.program or trial.code == codes[_strategy(trial)]).values())


def _trial(line: bytes) -> Trial:
    trial = Trial(**parse_json(line))
    texts = (trial.status, trial.message, trial.code)
    if not isinstance(trial.config, dict) or not all(isinstance(text, str) for text in texts):
        raise TypeError
    if (trial.status == "ok") != (trial.time_us is not None and 0 < trial.time_us < math.inf):
        raise ValueError
    return trial


def _strategy(trial: Trial) -> str:
    return str(trial.config.get(STRATEGY, ""))


def without_twins(trials: Sequence[Trial]) -> list[Trial]:
    """Configs with one program are one trial. After an edit, a twin may be all that is left of it."""
    standing = {trial.code: trial for trial in sorted(trials, key=lambda trial: not trial.is_twin)}
    return [trial for trial in trials if not trial.is_twin or standing[trial.code] is trial]


def progress(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    return [
        {"trial": place, "time": trial.time_us, "config": describe_config(trial.config), "strategy": _strategy(trial)}
        for place, trial in enumerate(trials, 1)
        if trial.status == "ok"
    ]


def failures(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """By cause, the commonest first, and within a cause by message."""
    causes: dict[str, dict[str, list[str]]] = {}
    for trial in trials:
        if trial.status != "ok":
            configs = causes.setdefault(trial.status, {}).setdefault(headline(trial.message)[:_LONGEST_MESSAGE], [])
            configs.append(describe_config(trial.config))
    found: list[dict[str, Any]] = [
        {"cause": cause, "count": sum(map(len, messages.values())), "messages": list(messages.items())}
        for cause, messages in causes.items()
    ]
    return sorted(found, key=lambda each: -each["count"])


def knobs(trials: Sequence[Trial], winner: Winner | None) -> list[dict[str, Any]]:
    """The strategies, and then the knobs of the one that won, since a knob means another thing in each."""
    passed = [trial for trial in trials if trial.status == "ok"]
    if not passed:
        return []
    chosen = winner.config if winner else min(passed, key=_time).config
    own = [trial for trial in passed if trial.config.get(STRATEGY) == chosen.get(STRATEGY)]
    profiles = {name: _profile(own, name, value) for name, value in chosen.items() if name != STRATEGY}
    profiles = {name: values for name, values in profiles.items() if len(values) > 1}
    shares = _importances(own, list(profiles))
    names = sorted(profiles, key=lambda name: -shares.get(name, 0))
    found = [{"name": name, "importance": shares.get(name), "values": profiles[name]} for name in names]
    strategies = _profile(passed, STRATEGY, chosen.get(STRATEGY))
    return [{"name": STRATEGY, "importance": None, "values": strategies}] * (len(strategies) > 1) + found


def _time(trial: Trial) -> float:
    return trial.time_us or math.inf


def _order(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (math.inf, json.dumps(value))


def _profile(trials: Sequence[Trial], name: str, chosen: Any) -> list[dict[str, Any]]:
    """For each value of a knob, how much slower its best trial was than the best of all."""
    groups: dict[tuple[float, str], list[Trial]] = {}
    for trial in trials:
        groups.setdefault(_order(trial.config.get(name)), []).append(trial)
    best = min(map(_time, trials), default=math.inf)
    return [
        {
            "value": str(group[0].config.get(name)),
            "loss": round(min(map(_time, group)) / best - 1, 4),
            "trials": len(group),
            "chosen": place == _order(chosen),
        }
        for place, group in sorted(groups.items())
    ]


def _importances(trials: Sequence[Trial], names: list[str]) -> dict[str, float]:
    """Each knob's share of the variance of log time. A forest sees through knobs that the search changed together."""
    if len(trials) < _FEWEST_TO_RANK or not names:
        return {}
    from sklearn.ensemble import ExtraTreesRegressor

    levels = {name: sorted({_order(trial.config.get(name)) for trial in trials}) for name in names}
    ranks = [[levels[name].index(_order(trial.config.get(name))) for name in names] for trial in trials]
    forest = ExtraTreesRegressor(n_estimators=12, random_state=0).fit(ranks, [math.log(_time(each)) for each in trials])
    return {name: round(float(share), 3) for name, share in zip(names, forest.feature_importances_, strict=True)}
