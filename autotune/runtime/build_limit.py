"""Limits the kernels that misses may build, so that a stream of new shapes cannot keep a program in the compiler."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable

from ..core.workload import Workload, digest

FIXED_SIZES = 2
"""Of a dimension that can vary: those of a batch, and of an epoch's last one. With a third, it does vary."""
PER_FAMILY = 8
PER_OP = 64


class BuildLimit:
    """The misses of one op that got a kernel of their own in this process, whether built or found on disk."""

    def __init__(self) -> None:
        self._granted: set[Hashable] = set()
        self._families: Counter[str] = Counter()
        self._varying: set[Hashable] = set()  # each is granted all of its ranges
        self._fixed: defaultdict[Hashable, set[Hashable]] = defaultdict(set)  # the sizes, by the workload that varies

    def refusal(self, workload: Workload, kind: str) -> str | None:
        """Why the workload gets no kernel of its own, if it does not."""
        granted = self._varying if workload.varies else self._granted
        if _name(workload, kind) in granted:
            return None
        if len(granted) >= PER_OP:
            return f"{workload.op} has built kernels for {PER_OP} untuned workloads"
        if not workload.varies and self._families[_family(workload, kind)] >= PER_FAMILY:
            return f"{workload.op} has built kernels for {PER_FAMILY} untuned batch sizes of one shape"
        return None

    def spend(self, workload: Workload, kind: str) -> None:
        if workload.varies:
            self._varying.add(_name(workload, kind))
        elif _name(workload, kind) not in self._granted:
            self._granted.add(_name(workload, kind))
            self._families[_family(workload, kind)] += 1

    def note_fixed(self, varied: Workload, kind: str) -> None:
        """A call of this size has got a kernel, or a search, for its size alone."""
        self._fixed[_name(varied, kind)].add(_sizes(varied))

    def is_varying(self, varied: Workload, kind: str) -> bool:
        fixed = self._fixed.get(_name(varied, kind), ())
        return len(fixed) >= FIXED_SIZES and _sizes(varied) not in fixed


def _name(workload: Workload, kind: str) -> Hashable:
    return workload.for_any_size().key, kind


def _sizes(workload: Workload) -> Hashable:
    return tuple(workload.dynamic_sizes.values())


def _family(workload: Workload, kind: str) -> str:
    """Equal for workloads that differ only in the first dimension of their largest-ranked tensors."""
    described = workload.to_json()
    rank = max(len(spec["shape"]) for spec in described["tensors"].values())
    for spec in described["tensors"].values():
        if len(spec["shape"]) == rank:
            spec.update(shape=spec["shape"][1:], strides=spec.get("strides", [])[1:])
    return digest([described, kind])
