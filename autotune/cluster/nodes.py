"""Finds the nodes of a cluster that can tune, and says why the others cannot."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from ..core.device import KINDS, Device
from ..core.errors import ArgumentError, warn_once
from ..core.versions import all_versions
from ..core.workload import Workload
from ..definition.op import Op
from . import tasks
from .code import Code, origin_of

_ANSWER_SECONDS = 180.0  # a first import of PyTorch from a network disk is slow
_MUST_AGREE = {"autotune": "autotune", "tilelang": "TileLang", "tvm_ffi": "tvm-ffi"}


@dataclass(eq=False)
class Node:
    id: str
    name: str
    cpus: int
    gpus: int
    cards: list[Device] = field(default_factory=list)  # or its one processor


def among(ids: Iterable[str]) -> dict[str, str]:
    """Ray's selector for these nodes."""
    return {"ray.io/node-id": f"in({','.join(ids)})"}


def living() -> list[Node]:
    return [
        Node(
            each["NodeID"],
            f"{each['NodeManagerHostname']} ({each['NodeID'][:8]})",
            int(each["Resources"].get("CPU", 0)),
            int(each["Resources"].get("GPU", 0)),
        )
        for each in ray.nodes()
        if each["Alive"]
    ]


class UsableNodes:
    """`nodes` are those that have passed so far. It raises when none is left."""

    def __init__(self, device: Any, threads: int | None) -> None:
        everyone = living()
        self.kind = str(device or "all")
        if self.kind == "all":
            self.kind = "cuda" if any(node.gpus for node in everyone) else "cpu"
        if self.kind not in KINDS:
            raise ArgumentError(f"Ray chooses the cards, so with --ray the device is cuda or cpu, not {device!r}")
        self.nodes = [node for node in everyone if (node.gpus if self.kind == "cuda" else node.cpus >= (threads or 1))]
        if not self.nodes:
            wanted = "a GPU" if self.kind == "cuda" else f"{threads or 1} CPU(s)"
            raise ArgumentError(f"none of the Ray cluster's {len(everyone)} node(s) offers {wanted}")
        self._refusals: list[str] = []
        self._check_versions()
        self._find_devices(threads)

    def _check_versions(self) -> None:
        ours = all_versions()
        for node, theirs in self._ask(tasks.versions, lambda node: ()):
            if other := next((name for name in _MUST_AGREE if theirs.get(name) != ours[name]), None):
                self._refuse(node, f"it has {_MUST_AGREE[other]} {theirs.get(other)}, and the driver {ours[other]}")

    def _find_devices(self, threads: int | None) -> None:
        for node, cards in self._ask(tasks.devices, lambda node: (self.kind, threads or node.cpus)):
            node.cards = cards
            if len({card.name for card in cards}) > 1:
                self._refuse(node, "it mixes models of card; start a node for each, with CUDA_VISIBLE_DEVICES")
            elif self.kind == "cuda" and len(cards) < node.gpus:
                self._refuse(node, f"it offers {node.gpus} GPUs, and PyTorch sees {len(cards)}")

    def check_code(self, code: Code, ops: Mapping[Op, Workload]) -> None:
        samples, sent = [(origin_of(op), workload) for op, workload in ops.items()], ray.put(code)
        for node, theirs in self._ask(tasks.identities, lambda node: (sent, samples, node.cards[0])):
            ours = {name: value for pair in ops.items() for name, value in tasks.identity(*pair, node.cards[0]).items()}
            if other := next((name for name in ours | theirs if theirs.get(name) != ours.get(name)), None):
                self._refuse(node, f"{other} differs from the driver's")
        for refusal in self._refusals:
            warn_once(refusal)

    def _ask(self, question: Callable[..., Any], arguments: Callable[[Node], tuple]) -> Iterator[tuple[Node, Any]]:
        """The tasks hold no resources, so a busy node answers too."""
        remote = ray.remote(num_cpus=0, max_retries=0)(question)
        asked = {node: remote.options(label_selector=among([node.id])).remote(*arguments(node)) for node in self.nodes}
        ready, _ = ray.wait(list(asked.values()), num_returns=len(asked), timeout=_ANSWER_SECONDS)
        for node, reference in asked.items():
            if reference not in ready:
                ray.cancel(reference, force=True)
                self._refuse(node, f"it did not answer within {_ANSWER_SECONDS:g} s")
                continue
            try:
                answer = ray.get(reference)
            except RayError as error:
                self._refuse(node, cause_of(error))
            else:
                yield node, answer

    def _refuse(self, node: Node, reason: str) -> None:
        self.nodes.remove(node)
        self._refusals.append(f"the node {node.name} is refused: {reason}")
        if not self.nodes:
            raise ArgumentError("\n  ".join(["no node of the Ray cluster can tune", *self._refusals]))


def cause_of(error: RayError) -> str:
    """Ray wraps a task's error in its traceback."""
    cause = getattr(error, "cause", None) or error
    lines = str(cause).strip().splitlines() or [""]
    return lines[-1] if "Traceback" in str(cause) else f"{type(cause).__name__}: {lines[0]}"
