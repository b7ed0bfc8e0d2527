"""What a worker is told about a workload."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..backends.request import Request
from ..definition.op import Op
from ..definition.tolerance import tolerances
from ..device import Device
from ..errors import DefinitionError
from ..space import Config
from ..store.trials import Trial, TrialLog
from ..tuning.options import Options
from ..versions import version_of
from ..workload import TensorSpec, Workload, digest
from .origin import Origin


@dataclass(frozen=True)
class Task:
    origin: Origin
    workload: Workload
    outputs: Mapping[str, TensorSpec | None]  # to infer them again, each builder might import much of PyTorch
    device: Device
    cache_dir: Path
    inputs: str | None
    codes: Mapping[str, str]  # by template: what its trials are valid for
    check: str
    timeout: float
    build_timeout: float

    @classmethod
    def of(
        cls, op: Op, workload: Workload, device: Device, cache_dir: Path, inputs: str | None, options: Options
    ) -> Task:
        codes, check = codes_of(op, device), digest([op.reference_hash, tolerances(op, workload)])
        outputs, limits = op.output_specs(workload), (options.timeout, options.build_timeout)
        return cls(Origin.of(op), workload, outputs, device, cache_dir, inputs, codes, check, *limits)

    @property
    def log(self) -> TrialLog:
        return TrialLog(self.cache_dir, self.device.name, self.workload.op, self.workload.key)

    def load_op(self) -> Op:
        op = _load(self.origin)
        if codes_of(op, self.device) != self.codes:
            raise DefinitionError(
                f"a template of {op.name} differs when {self.origin.file} is imported again: "
                "it has been edited since, or depends on a value that changes"
            )
        return op

    def request(self, op: Op, config: Config) -> Request:
        return Request(op, self.workload, config, self.device, self.outputs)

    def trial(self, op: Op, config: Config, status: str, time_us: float | None = None, message: str = "") -> Trial:
        return Trial(config, status, time_us, message, self.code_of(op, config), self.check)

    def code_of(self, op: Op, config: Config) -> str:
        template = op.template_of(config, self.device.kind)
        return f"{self.codes[template.name]}/{self.inputs or ''}" if template else "none"


@cache
def _load(origin: Origin) -> Op:
    return origin.load()


def codes_of(op: Op, device: Device) -> dict[str, str]:
    return {template.name: f"{template.hash}/{version_of('tilelang')}" for template in op.templates_for(device.kind)}
