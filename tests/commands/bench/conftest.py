import pytest
from helpers import H100

from autotune.commands.bench.document import Document
from autotune.commands.bench.results import BenchResult
from autotune.timing.ceilings import Ceilings
from autotune.timing.summary import Summary

CEILINGS = Ceilings(gbps=2000.0, tflops=500.0)


@pytest.fixture
def measured():
    def make(name, ours, op="add", traffic=(1e6, 2e6, 1.5e6), width=0.002, **peers):
        result = BenchResult(op, name, "planned", key=f"{op} {name}", source="exact", config={"block": 8})
        times = {"ours": ours, **peers}
        summaries = {key: Summary(us, (us * (1 - width), us * (1 + width)), 0.01) for key, us in times.items()}
        result.set_times(summaries, {"ours": 17.5, "eager": 21.5})
        result.set_rates(traffic, CEILINGS)
        return result

    return make


@pytest.fixture
def document():
    return lambda *results, device=H100, torch="2.11": Document(device, {"torch": torch}, CEILINGS, list(results))
