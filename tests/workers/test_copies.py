import gc
import tempfile
from pathlib import Path

from autotune.workers.pool import WorkerPool


def test_a_copy_does_not_finalise_its_callers_garbage(tmp_path):
    gc.disable()
    try:
        cycle = [tempfile.TemporaryDirectory(dir=tmp_path)]
        cycle.append(cycle)
        folder = Path(cycle[0].name)
        del cycle
        with WorkerPool() as pool:
            pool.wait_for(pool.start_in_copy(lambda report: gc.collect(), lambda event: None))
        assert (folder.exists(), gc.isenabled()) == (True, False)
    finally:
        gc.enable()
