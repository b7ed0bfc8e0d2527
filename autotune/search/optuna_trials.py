"""How configs and results appear in an Optuna study."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from autotune.core.space import Config, Space
from autotune.search.encoding import knob_values, value_key
from autotune.search.observations import Observation


class Parameters:
    """Each knob as a categorical parameter, with the values of the space and of `configs`, which may lie outside it."""

    def __init__(self, space: Space, configs: Sequence[Config] = ()) -> None:
        knobs = {name: {value_key(value): value for value in values} for name, values in knob_values(space).items()}
        for config in configs:
            for name, value in config.items():
                knobs.setdefault(name, {}).setdefault(value_key(value), value)
        self._values = {name: list(values.values()) for name, values in knobs.items() if values}
        self._choices = {name: _choices(values) for name, values in self._values.items()}
        self._distributions = {name: CategoricalDistribution(list(c.values())) for name, c in self._choices.items()}

    def distributions(self, config: Config) -> dict[str, BaseDistribution]:
        return {name: self._distributions[name] for name in config}

    def choice(self, name: str, value: Any) -> Any:
        choices, key = self._choices[name], value_key(value)
        if key not in choices:
            # A listed branch names only one of the values that Python finds equal, such as 1 and 1.0.
            key = value_key(self._values[name][self._values[name].index(value)])
        return choices[key]

    def value(self, name: str, choice: Any) -> Any:
        return self._values[name][self._distributions[name].choices.index(choice)]

    def finished_trial(self, observation: Observation, **attributes: Any) -> FrozenTrial:
        return optuna.trial.create_trial(
            user_attrs=attributes,
            state=TrialState.FAIL if observation.time_us is None else TrialState.COMPLETE,
            value=observation.time_us,
            params={name: self.choice(name, value) for name, value in observation.config.items()},
            distributions=self.distributions(observation.config),
        )


def _choices(values: Sequence[Any]) -> dict[str, Any]:
    """Optuna stores only scalars, and confuses True with 1: such a knob's values are shown as text."""
    plain = not any(isinstance(value, list | tuple | dict) for value in values) and len(set(values)) == len(values)
    return {value_key(value): value if plain else value_key(value) for value in values}


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def add_trials(study: optuna.Study, trials: Sequence[FrozenTrial]) -> None:
    """A database refuses new choices for a parameter, so a widened knob's new values go under `knob (2)`."""
    stored = {name: each for old in study.get_trials(deepcopy=False) for name, each in old.distributions.items()}
    for trial in trials:
        params, distributions = {}, {}
        for knob, value in trial.params.items():
            names = (f"{knob} ({number})" if number > 1 else knob for number in itertools.count(1))
            name = next(name for name in names if name not in stored or value in getattr(stored[name], "choices", ()))
            params[name], distributions[name] = value, stored.setdefault(name, trial.distributions[knob])
        trial.params, trial.distributions = params, distributions
        study.add_trial(trial)


def export_study(space: Space, observations: Sequence[Observation], storage: str, name: str) -> None:
    """Write the observations to an Optuna storage URL, for optuna-dashboard. Replaces a study of that name."""
    parameters = Parameters(space, [observation.config for observation in observations])
    trials = [parameters.finished_trial(observation) for observation in observations]
    with quiet():
        with contextlib.suppress(KeyError):
            optuna.delete_study(study_name=name, storage=storage)
        optuna.create_study(storage=storage, study_name=name, direction="minimize").add_trials(trials)
