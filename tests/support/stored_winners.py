"""Winners and trials put straight into a cache, for tests that need no search."""

from autotune.definition.tolerance import tolerances
from autotune.manifest.rows import as_row
from autotune.store.winners import Winner, Winners
from autotune.tuning.options import Options
from autotune.versions import all_versions
from autotune.workers.task import Task


def store_winner(cache, entry, device, config, time_us=10.0, trials=(), **changes):
    """Each of `trials` is a config, a status, a time and a message."""
    op, workload = entry.op, entry.workload
    template = op.template_of(config, device.kind)
    timing = {"config": config, "time_us": time_us, "interval_us": [0.99 * time_us, 1.01 * time_us], "spread": 0.01}
    fields = timing | {
        "workload": workload.to_json(),
        "row": as_row(workload),
        "device": {"name": device.name, **device.to_json()},
        "template": template.name,
        "template_hash": template.hash,
        "torch_us": 3 * time_us,
        "default_us": 2 * time_us,
        "finalists": [timing | {"template_hash": template.hash, "grid_barrier": False}],
        "tolerances": {name: list(each) for name, each in tolerances(op, workload).items()},
        "reference_hash": op.reference_hash,
        "search": {"trials": len(trials), "stop": "exhausted", "sampler": "model"},
        "versions": all_versions(),
        "tuned_at": "2026-01-02T03:04:05+00:00",
    }
    Winners(cache).save(workload, device, Winner(**fields | changes))
    task = Task.of(op, workload, device, cache, None, Options())
    for trial in trials:
        task.log.append(task.trial(op, *trial))
