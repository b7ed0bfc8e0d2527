"""What a runner is told about a workload, and about each kernel that it is to run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..backends.request import Request
from ..checking import cases
from ..core.device import Device
from ..core.space import Config
from ..core.workload import TensorSpec, Workload
from ..definition.op import Op
from ..definition.reference import reference_hash
from ..definition.tolerance import tolerances
from ..store.binaries import Binary
from ..store.proofs import Sizes
from ..store.trials import Trial, TrialLog, check_of, code_of


@dataclass(frozen=True)
class Candidate:
    """A built config. Its last two fields need the template's callbacks, which stay with the caller."""

    config: Config
    binary: Binary
    left_out: frozenset[str]  # the cases whose dynamic sizes it is not valid for
    sizes: Sizes  # what the other cases cover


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

    @classmethod
    def of(
        cls, op: Op, workload: Workload, device: Device, cache_dir: Path, inputs: str | None, timeout: float
    ) -> Task:
        outputs, reference = op.output_specs(workload), reference_hash(op, workload)
        check = check_of(reference, tolerances(op, workload))
        return cls(op, workload, outputs, device, cache_dir, inputs, reference, check, timeout)

    @property
    def log(self) -> TrialLog:
        return TrialLog(self.cache_dir, self.device.name, self.workload.op, self.workload.key)

    def request(self, config: Config) -> Request:
        return Request(self.op, self.workload, config, self.device, self.outputs)

    def candidate(self, config: Config, binary: Binary) -> Candidate:
        op, workload, device = self.op, self.workload, self.device
        resized = cases.at_other_sizes(op, workload)
        served = {name: each for name, each in resized.items() if cases.serves(op, config, each, device)}
        return Candidate(config, binary, frozenset(resized.keys() - served), cases.range_of(workload, *served.values()))

    def trial(
        self, config: Config, tried: Binary | str, status: str, time_us: float | None = None, message: str = ""
    ) -> Trial:
        """`tried` is the config's binary, or its program if it came to none."""
        program, built_with = (tried.program, tried.built_with) if isinstance(tried, Binary) else (tried, None)
        return Trial(config, status, time_us, message, code_of(program, self.inputs), self.check, built_with)
