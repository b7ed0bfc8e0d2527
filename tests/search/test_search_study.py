import optuna
from optuna.trial import TrialState

from autotune.core.space import Branch, Space
from autotune.search import Observation, Search, export_study

SPACE = Space([Branch({"block": [32, 64, 128], "tile": [[1, 2], [2, 1]]})])
HISTORY = [Observation({"block": 32, "tile": [1, 2]}, 3.0), Observation({"block": 7, "tile": [2, 1]}, None)]


def test_the_study_mirrors_history_and_new_trials():
    verbosity = optuna.logging.get_verbosity()
    search = Search(SPACE, budget=4, history=HISTORY)
    told, _ = search.ask(8)
    search.tell(told, 2.0)
    states = [trial.state for trial in search.study.trials]
    assert states == [TrialState.COMPLETE, TrialState.FAIL, TrialState.COMPLETE, TrialState.RUNNING]
    assert search.study.best_params == {"block": told["block"], "tile": str(told["tile"])}
    assert optuna.logging.get_verbosity() == verbosity


def test_export_replaces_a_study_of_the_same_name(tmp_path):
    storage = f"sqlite:///{tmp_path}/studies.db"
    export_study(SPACE, HISTORY * 2, storage, "op")
    export_study(SPACE, HISTORY, storage, "op")
    study = optuna.load_study(study_name="op", storage=storage)
    assert [trial.value for trial in study.trials] == [3.0, None]
    assert study.best_params == {"block": 32, "tile": "[1, 2]"}
