"""Chooses which configs to try, and when to stop."""

from autotune.search.loop import Search
from autotune.search.observations import PROGRAM_FEATURES, Observation, Prior
from autotune.search.optuna_trials import export_study

__all__ = ["PROGRAM_FEATURES", "Observation", "Prior", "Search", "export_study"]
