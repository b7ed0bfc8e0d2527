"""Verdicts of the check on a binary and a workload, so that each is reached once for a cache."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ..backends.request import Request
from ..core.workload import Workload, digest
from ..definition.tolerance import tightened, tolerances
from .binaries import Binary
from .files import FORMAT, append_line, parse_json
from .winners import Winner

Sizes = Mapping[str, Sequence[int]]
"""The least and the greatest size that was checked, by dynamic dimension."""

_unwritten: dict[Path, list[Verdict]] = {}  # where the cache is read-only


@dataclass(frozen=True)
class Verdict:
    tolerances: Mapping[str, Sequence[float]]
    sizes: Sizes
    failure: str | None = None

    def proves(self, workload: Workload, tolerances: Mapping[str, Sequence[float]]) -> bool:
        return self.failure is None and covers(self.sizes, workload) and not tightened(tolerances, self.tolerances)

    def refutes(self, tolerances: Mapping[str, Sequence[float]]) -> bool:
        return self.failure is not None and not tightened(self.tolerances, tolerances)


def covers(sizes: Sizes, workload: Workload) -> bool:
    return all(
        name in sizes and sizes[name][0] <= size <= sizes[name][1] for name, size in workload.dynamic_sizes.items()
    )


class Proofs:
    """Those of one binary on one workload, against one reference."""

    def __init__(self, cache_dir: Path, request: Request, binary: Binary, reference: str) -> None:
        workload = request.workload.for_any_size()
        name = digest([request.device.name, workload.key, request.sizes, binary.built_with, reference])
        self._request, self._binary, self._reference = request, binary, reference
        self.path = cache_dir / "proofs" / binary.descriptor["key"] / f"{name}.jsonl"

    def read(self) -> list[Verdict]:
        verdicts = []
        with suppress(OSError):
            for line in self.path.read_bytes().splitlines():
                with suppress(ValueError):  # a torn line is reached again
                    document = parse_json(line)
                    if document.pop("checksum", None) == digest(document):
                        verdicts.append(Verdict(**document))
        return [*verdicts, *_unwritten.get(self.path, ())]

    def prove(self, winner: Winner | None) -> bool:
        """Whether the binary has passed the check: as a finalist of this winner, or on its own."""
        request, binary = self._request, self._binary
        finalist = (winner and winner.reference_hash == self._reference and winner.finalist(request.config)) or {}
        is_same = (finalist.get("program"), finalist.get("built_with")) == (binary.program, binary.built_with)
        if is_same and covers(finalist.get("sizes", {}), request.workload):
            return True
        allowed = tolerances(request.op, request.workload)
        return any(each.proves(request.workload, allowed) for each in self.read())

    def add(self, verdict: Verdict) -> None:
        document = asdict(verdict)
        if digest(document) in (digest(asdict(each)) for each in self.read()[-1:]):
            return
        try:
            append_line(self.path, json.dumps({"format": FORMAT, **document, "checksum": digest(document)}).encode())
        except OSError:
            _unwritten.setdefault(self.path, []).append(verdict)
