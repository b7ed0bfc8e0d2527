"""Says what `patch` did and what it left."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch.nn import Module

_NAMES_SHOWN = 4


class Declined(Exception):
    """A module is left as it is. The message, which goes into the report, says why."""


@dataclass
class Report:
    names: dict[Module, str]
    swapped: list[Module] = field(default_factory=list)
    not_swapped: dict[Module, str] = field(default_factory=dict)
    found: list[str] = field(default_factory=list)  # the name of a pattern, for each place that has it
    fused: dict[Module, str] = field(default_factory=dict)  # by the name of the fusion
    not_fused: dict[Module, str] = field(default_factory=dict)
    not_traced: dict[Module, str] = field(default_factory=dict)

    def __str__(self) -> str:
        summary = f"autotune.patch: {len(self.swapped)} of {len(self.swapped) + len(self.not_swapped)} layers swapped"
        if self.fused or self.not_fused:
            counts = ", ".join(f"{count} with {name}" for name, count in Counter(self.fused.values()).items())
            summary += f", {len(self.fused)} fused" + (f" ({counts})" if counts else "")
        if self.found:
            summary += "\n  found: " + ", ".join(f"{count} {name}" for name, count in Counter(self.found).items())
        sections = {"not swapped": self.not_swapped, "not fused": self.not_fused, "not traced": self.not_traced}
        return "\n".join([summary, *(line for title, left in sections.items() for line in self._lines(title, left))])

    def _lines(self, title: str, reasons: dict[Module, str]) -> Iterable[str]:
        by_reason: dict[str, list[str]] = {}
        for module, name in self.names.items():
            if module in reasons:
                by_reason.setdefault(reasons[module], []).append(name or type(module).__name__)
        for reason, names in by_reason.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            yield f"  {title}: {', '.join(names[:_NAMES_SHOWN])}{more}: {reason}"
