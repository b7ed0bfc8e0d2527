"""Which of a workload's logged trials still hold: those whose config traces to the program that was tried."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..core.space import Config, config_key
from ..definition.op import STRATEGY
from ..store.trials import UNTRACED, Trial, by_config, code_of


@dataclass(frozen=True)
class History:
    current: list[Trial]
    adopted: list[Trial]  # those among them that are not in the log yet
    others: list[Trial]  # of other programs, whose times are hints

    @classmethod
    def of(
        cls, logged: Sequence[Trial], inputs: str | None, program_of: Callable[[Config], str | None], has_winner: bool
    ) -> History:
        """`program_of` gives None for a config that is no part of this search."""
        if all(trial.program is None for trial in logged):
            adopted = _adopt(logged, inputs, program_of)
            return cls(adopted, adopted, [] if adopted else list(logged))
        last = by_config(logged)

        def is_current(trial: Trial) -> bool:
            if last[config_key(trial.config)].program == UNTRACED:  # only the winner can show that nothing has changed
                return has_winner and trial.program == UNTRACED
            program = trial.program and program_of(trial.config)
            return program is not None and trial.code == code_of(program, inputs)

        current = list(filter(is_current, logged))
        return cls(current, [], [trial for trial in logged if trial not in current])


def _adopt(logged: Sequence[Trial], inputs: str | None, program_of: Callable[[Config], str | None]) -> list[Trial]:
    """Trials that name no program are taken for today's, once. Only their times are: the finals check again."""
    latest = {trial.config.get(STRATEGY): trial.code for trial in logged}
    version_and_inputs = code_of("", inputs).partition("/")[2]
    return [
        replace(trial, code=code_of(program, inputs))
        for trial in logged
        if trial.status == "ok"
        and trial.code == latest[trial.config.get(STRATEGY)]
        and trial.code.partition("/")[2] == version_and_inputs
        and (program := program_of(trial.config))
    ]
