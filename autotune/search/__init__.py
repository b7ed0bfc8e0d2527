"""Chooses which configs to try, and when to stop."""

from autotune.search.loop import Search
from autotune.search.observations import Observation, Prior
from autotune.search.optuna_trials import export_study

__all__ = ["Observation", "Prior", "Search", "export_study"]
