"""The share of a step's device time that our ops cover: each process's note of it, and the words for the user."""

from __future__ import annotations

import json
import os
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ...store.files import write_atomically

STEP, FIRST_STEP, PART = "a step", "the first step, with its warm-up", "a part of a step"
_BEST_FIRST = (STEP, FIRST_STEP, PART)
_OPS_SHOWN = 6


@dataclass(frozen=True)
class Share:
    """Times are in nanoseconds."""

    kind: str = "cpu"
    span: str = PART
    total: int = 0
    by_op: dict[str, int] = field(default_factory=dict)
    obstacle: str | None = None  # why nothing was measured

    def note(self, folders: list[str]) -> None:
        """Under a name of its own, since a later one may be worse."""
        for folder in folders:
            with suppress(OSError):  # the recording has ended
                path = Path(folder, f"{os.getpid()}-{_BEST_FIRST.index(self.span)}-{bool(self.total)}.share")
                write_atomically(path, json.dumps(asdict(self)).encode(), in_cache=False)


def describe_shares(folder: Path) -> list[str]:
    """A line for each kind of device, over all the processes that measured it best."""
    shares = [Share(**json.loads(path.read_bytes())) for path in sorted(folder.glob("*.share"))]
    measured = [share for share in shares if share.total]
    if not measured:
        obstacles = sorted({share.obstacle for share in shares if share.obstacle})
        return [f"the share of the time that these ops cover was not measured, since {each}" for each in obstacles[:1]]
    kinds = sorted({share.kind for share in measured})
    return [_describe([share for share in measured if share.kind == kind]) for kind in kinds]


def _describe(shares: list[Share]) -> str:
    span = min((share.span for share in shares), key=_BEST_FIRST.index)
    best = [share for share in shares if share.span == span]
    total, by_op = sum(share.total for share in best), sum((Counter(share.by_op) for share in best), Counter[str]())
    parts = [f"{op} {time / total:.0%}" for op, time in by_op.most_common(_OPS_SHOWN)]
    clock = "GPU" if best[0].kind == "cuda" else "CPU"
    covered = f"these ops cover {by_op.total() / total:.0%} of the {total / len(best) / 1e6:,.1f} ms of {clock} time in"
    return f"{covered} {span}: {', '.join(parts + ['...'] * (len(by_op) > _OPS_SHOWN))}".removesuffix(": ")
