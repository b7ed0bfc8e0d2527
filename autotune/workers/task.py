"""What a runner is told about a workload, and about each kernel that it is to run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends import resources
from ..backends.request import Request
from ..checking import cases
from ..checking.given import GivenTensors, Kept, least_kept
from ..core.device import Device
from ..core.space import Config
from ..core.workload import TensorSpec, Workload
from ..definition.op import Op
from ..definition.reference import reference_hash
from ..definition.tolerance import tolerances
from ..store.binaries import Binary
from ..store.proofs import Sizes
from ..store.trials import Trial, TrialLog, check_of, code_of, name_of_given
from ..store.winners import Winner

if TYPE_CHECKING:
    from .sending import SentTask


@dataclass(frozen=True)
class Candidate:
    """A built config. Its `left_out` and `sizes` need the template's callbacks, which stay with the caller."""

    config: Config
    binary: Binary
    left_out: frozenset[str]  # the cases whose dynamic sizes it is not valid for
    sizes: Sizes  # what the other cases cover
    own_task: SentTask | None = None  # where the shapes of its tensors follow its knobs
    problem: str = ""  # it can be compared only with the candidates that have the same


@dataclass(frozen=True)
class Task:
    op: Op
    workload: Workload
    outputs: Mapping[str, TensorSpec | None]
    device: Device
    cache_dir: Path
    inputs: str | None  # the generator whose values are timed
    reference: str
    check: str
    timeout: float  # seconds for one run of a kernel
    tensors: GivenTensors | None = None  # the user's own, which are timed in place of a generator's
    kept: Kept = "none"
    witnesses: tuple[Candidate, ...] | None = None  # with no reference: the configs that a new one must agree with

    @classmethod
    def of(
        cls, op: Op, workload: Workload, device: Device, cache_dir: Path, inputs: str | None, timeout: float
    ) -> Task:
        outputs, reference = op.output_specs(workload), reference_hash(op, workload)
        check = check_of(reference, tolerances(op, workload))
        return cls(op, workload, outputs, device, cache_dir, inputs, reference, check, timeout)

    def on(self, tensors: GivenTensors | None, winner: Winner | None) -> Task:
        """With the user's tensors, if any. The workload's winner may have shown that no others are valid."""
        if tensors is None:
            return self
        kept = "all" if winner and winner.kept == "all" else least_kept(self.op, self.workload)
        return replace(self, tensors=tensors, kept=kept)

    @property
    def timed_on(self) -> str | None:
        """Names the values that its trials hold for."""
        return name_of_given(self.tensors.digest, self.kept) if self.tensors else self.inputs

    @property
    def log(self) -> TrialLog:
        return TrialLog(self.cache_dir, self.device.name, self.workload.op, self.workload.key)

    def request(self, config: Config) -> Request:
        return Request(self.op, self.workload, config, self.device, self.outputs)

    def candidate(self, config: Config, binary: Binary) -> Candidate:
        op, workload, device = self.op, self.workload, self.device
        resized = cases.at_other_sizes(op, workload)
        checked = resized if self.kept == "none" else {}  # given values come in one size
        served = {name: each for name, each in checked.items() if cases.serves(op, config, each, device)}
        return Candidate(config, binary, frozenset(resized.keys() - served), cases.range_of(workload, *served.values()))

    def trial(
        self, config: Config, tried: Binary | str, status: str, time_us: float | None = None, message: str = ""
    ) -> Trial:
        """`tried` is the config's binary, or its program if it came to none."""
        program, built_with = (tried.program, tried.built_with) if isinstance(tried, Binary) else (tried, None)
        features = (
            resources.features(tried.descriptor.get("launches", ()), self.device) if isinstance(tried, Binary) else {}
        )
        return Trial(
            config, status, time_us, message, code_of(program, self.timed_on), self.check, built_with, features
        )
