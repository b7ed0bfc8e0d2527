"""What `show` and `check` print."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ..checking.agreement import MATCHES
from ..commands.check import Checked
from ..commands.failures import Failure
from ..commands.show import Shown
from ..core.text import describe_config, number, printable
from .tables import padded

_RESOURCES = {
    "registers": "registers",
    "spill_bytes": "spilled B",
    "shared_bytes": "shared B",
    "blocks": "blocks",
    "threads": "threads",
}

_HOW_TO_REPEAT = """
To repeat a failure, call .with_config(...) on the op or the tuned function. This command writes that line
for an op that a manifest or --import names, and for a tuned function at the top level of a file."""


def print_json(workloads: Sequence[Shown] | Sequence[Checked]) -> None:
    print(json.dumps({"workloads": [asdict(each) for each in workloads]}, indent=2))


def print_shown(workloads: Sequence[Shown]) -> None:
    for place, shown in enumerate(workloads):
        status = shown.status + ", shipped" * shown.shipped
        print("\n" * bool(place) + printable(f"{shown.op} {shown.id} on {shown.device}: {status}"))
        _print_indented(shown.reason or "", 2)
        if shown.config is not None:
            _print_winner(shown)
        _print_failures(shown.failures)
        if any(each.repeat is None for each in shown.failures):
            _print_indented(_HOW_TO_REPEAT, 2)
        if shown.outdated_failures:
            print(f"  {shown.outdated_failures} config(s) failed before the template was changed; tune it again.")
        if shown.source is not None:
            print()
            _print_indented(shown.source, 0)


def _print_winner(shown: Shown) -> None:
    times = {"": shown.time_us, "PyTorch ": shown.torch_us, "the default config ": shown.default_us}
    listed = ", ".join(f"{name}{number(time, ' µs')}" for name, time in times.items() if time)
    trials = f"{shown.trials} trial" + "s" * (shown.trials != 1)
    _print_indented(f"winner: {_config(shown.config)}, which {shown.check}\n{listed}; {trials}, on {shown.tuned_at}", 2)
    _print_indented("\n".join(shown.notes), 2)
    rows = [
        {"finalist": _config(each["config"]), "µs": number(each["time_us"])}
        | {"mid-range µs": number(each["between_us"]), **_resource_cells(each)}
        | {"": "winner" * (each["config"] == shown.config)}
        for each in shown.finalists
    ]
    if rows:
        _print_indented("\n".join(["", *padded(rows)]), 2)


def _config(config: Mapping[str, Any] | None) -> str:
    return printable(describe_config(dict(config or {}))) or "(no knobs)"


def _resource_cells(resources: Mapping[str, Any]) -> dict[str, str]:
    return {title: "" if resources[name] is None else f"{resources[name]:,}" for name, title in _RESOURCES.items()}


def _print_failures(failures: Sequence[Failure]) -> None:
    """Configs that failed alike share one copy of the message. A line is never folded, so that it can be copied."""
    alike: dict[tuple[str, str], list[Failure]] = {}
    for failure in failures:
        alike.setdefault((failure.cause, failure.message), []).append(failure)
    for (cause, message), group in alike.items():
        print(f"\n  {len(group)} config(s) failed with {printable(cause)}:")
        _print_indented(message, 6)
        for failure in group:
            print(f"    {_config(failure.config)}")
            _print_indented(failure.repeat or "", 6)


def _print_indented(text: str, width: int) -> None:
    for line in text.split("\n") if text else ():
        print((" " * width + printable(line.expandtabs(4))).rstrip())


def print_checked(results: Sequence[Checked]) -> None:
    for result in results:
        if result.failures:
            print(printable(f"{result.op} {result.id} on {result.device}:"))
            _print_failures(result.failures)
            print()
    print(*padded([_checked_cells(result) for result in results]), "", sep="\n")
    for result in results:
        for check in sorted({each["check"] for each in result.configs} - {None, MATCHES}):
            print(f"{result.op} {printable(result.id)} has no reference: a config that passed {check}")
        if result.reason:
            _print_indented(f"{result.op} {printable(result.id)} {result.status}: {result.reason}", 0)
    counts = Counter(each["status"] for result in results for each in result.configs)
    total = ", ".join(f"{count} {status}" for status, count in counts.items())
    is_unchecked = "built" in counts
    print(f"configs: {total or 'none'}" + "; the results of those that were only built are unchecked" * is_unchecked)


def _checked_cells(result: Checked) -> dict[str, str]:
    def most(name: str) -> str:
        values = [each[name] for each in result.configs if each[name] is not None]
        return f"{max(values):,}" if values else ""

    spilling = [bool(each["spill_bytes"]) for each in result.configs if each["spill_bytes"] is not None]
    return {
        "op": result.op,
        "workload": printable(result.id),
        "arch": result.arch if result.arch.startswith("sm_") else "",
        "status": result.status,
        "configs": str(len(result.configs)),
        "failed": str(len(result.failures)),
        "spilling": str(sum(spilling)) if spilling else "",
        "most registers": most("registers"),
        "most shared B": most("shared_bytes"),
    }
