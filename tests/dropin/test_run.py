"""`autotune run`, on the README's script."""

import re
import sys

import pytest
from helpers import ROOT, cli, logged_trials


def test_an_unedited_script_is_tuned_once_and_keeps_its_output_and_status(tmp_path):
    text = re.search(r"(?ms)^```python\n(# scale.py\n.*?)^```", (ROOT / "README.md").read_text())[1]
    assert "import autotune" not in text
    (script := tmp_path / "scale.py").write_text(f"{text}print('done')\nraise SystemExit(7)\n")
    # The shell makes the script a child of the command.
    command = ["run", "--cache-dir", tmp_path, "--trials", 2, "--", "sh", "-c", '"$@"; exit $?', "-", sys.executable]
    first = cli(*command, script)
    assert (first.returncode, first.stdout) == (7, "done\n"), first.stderr
    assert "agrees with the other configs; 2 of " in first.stderr
    assert len(logged_trials(tmp_path)) == 2

    second = cli(*command, script)
    assert (second.returncode, second.stdout, "configs" in second.stderr) == (7, "done\n", False)
    assert len(logged_trials(tmp_path)) == 2


@pytest.mark.parametrize(("ours", "pythons", "cause"), [(["--trials", 0], "-u", "trials"), ([], "-uI", "python -I")])
def test_a_bad_flag_is_refused_before_the_script_runs(ours, pythons, cause):
    done = cli("run", *ours, "--", sys.executable, pythons, "-c", "print('ran')")
    assert (done.returncode, done.stdout, cause in done.stderr) == (2, "", True)
