"""Winners and trials put straight into a cache, for tests that need no search."""

from helpers import request_for

from autotune.core.versions import all_versions
from autotune.definition.tolerance import tolerances
from autotune.manifest.rows import as_row
from autotune.store.programs import Programs
from autotune.store.winners import SHORT, Winner, Winners
from autotune.workers.task import Task


def store_winner(cache, entry, device, config, time_us=10.0, trials=(), program=None, **changes):
    """Each of `trials` is a config, a status, a time and a message. Another `program` makes it stale."""
    op, workload, programs = entry.op, entry.workload, Programs(cache)
    task = Task.of(op, workload, device, cache, None, timeout=30)

    def program_of(config):
        return programs.of(request_for(op, workload, config, device)).program

    timing = {"config": config, "time_us": time_us, "interval_us": [0.99 * time_us, 1.01 * time_us], "spread": 0.01}
    searched = " ".join(program_of(tried)[:SHORT] for tried, *_ in trials)
    fields = timing | {
        "workload": workload.to_json(),
        "row": as_row(workload),
        "device": {"name": device.name, **device.to_json()},
        "template": op.template_of(config, device.kind).name,
        "torch_us": 3 * time_us,
        "default_us": 2 * time_us,
        "finalists": [timing | {"program": program or program_of(config), "grid_barrier": False}],
        "tolerances": {name: list(each) for name, each in tolerances(op, workload).items()},
        "reference_hash": task.reference,
        "search": {"trials": len(trials), "stop": "exhausted", "sampler": "model", "programs": searched},
        "versions": all_versions(),
        "tuned_at": "2026-01-02T03:04:05+00:00",
        "origin": op.origin,
    }
    Winners(cache).save(workload, device, Winner(**fields | changes))
    for tried, *outcome in trials:
        task.log.append(task.trial(tried, program_of(tried), *outcome))


def changed(winner, program=None, **changes):
    """A winner's JSON with other fields. With a `program`, it is as if its template had been another."""
    if program:
        changes["finalists"] = [each | {"program": program} for each in winner["finalists"]]
    if changes.get("finalists") == []:  # a config that was once tuned, with no program on record
        changes["finalists"] = [{"config": changes["config"]}]
    return winner | changes
