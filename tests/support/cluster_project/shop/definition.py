import os
import time
from pathlib import Path

import autotune

PASSES = int(os.environ.get("PASSES", "1"))  # a node that sets it has another template


def baseline(x):
    """The finals time it, so a test can hold a node there, with all of a workload's trials done."""
    if gate := os.environ.get("GATE"):
        Path(f"{gate}.reached").write_text(__file__)
        while Path(gate).exists():
            time.sleep(0.05)
    return x * 3


@autotune.op(
    autotune.Template(
        "shop.kernel:tiled", space=Path(__file__).with_name("space.yaml"), params=lambda: {"passes": PASSES}
    ),
    baseline=baseline,
)
def triple(x):
    return x * 3
