"""Limits the kernels that misses may build, so that a stream of new shapes cannot keep a program in the compiler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from ..core.workload import Workload, digest

PER_FAMILY = 8
PER_OP = 64


class BuildLimit:
    """The misses of one op that got a kernel of their own in this process, whether built or found on disk."""

    def __init__(self) -> None:
        self._granted: set[Hashable] = set()
        self._families: Counter[str] = Counter()

    def refusal(self, workload: Workload, kind: str) -> str | None:
        """Why the workload gets no kernel of its own, if it does not."""
        if (workload.key, kind) in self._granted:
            return None
        if len(self._granted) >= PER_OP:
            return f"{workload.op} has built kernels for {PER_OP} untuned workloads"
        if self._families[_family(workload, kind)] >= PER_FAMILY:
            return f"{workload.op} has built kernels for {PER_FAMILY} untuned batch sizes of one shape"
        return None

    def spend(self, workload: Workload, kind: str) -> None:
        if (workload.key, kind) not in self._granted:
            self._granted.add((workload.key, kind))
            self._families[_family(workload, kind)] += 1


def _family(workload: Workload, kind: str) -> str:
    """Equal for workloads that differ only in the first dimension of their largest-ranked tensors."""
    described = workload.to_json()
    rank = max(len(spec["shape"]) for spec in described["tensors"].values())
    for spec in described["tensors"].values():
        if len(spec["shape"]) == rank:
            spec.update(shape=spec["shape"][1:], strides=spec.get("strides", [])[1:])
    return digest([described, kind])
