"""What a worker is told about a workload."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

from ..backends.request import Request
from ..checking import switches
from ..core.device import Device
from ..core.space import Config
from ..core.workload import TensorSpec, Workload
from ..definition.op import Op
from ..definition.reference import reference_hash
from ..definition.tolerance import tolerances
from ..manifest.options import TuningOptions
from ..store.binaries import Binary
from ..store.trials import Trial, TrialLog, check_of, code_of
from .origin import Origin

_switches: dict[str, dict[str, Any]] = {}  # as each file of ops leaves them


@dataclass(frozen=True)
class Task:
    origin: Origin
    workload: Workload
    outputs: Mapping[str, TensorSpec | None]  # to infer them again, each builder might import much of PyTorch
    device: Device
    cache_dir: Path
    inputs: str | None
    reference: str
    check: str
    timeout: float
    build_timeout: float

    @classmethod
    def of(
        cls, op: Op, workload: Workload, device: Device, cache_dir: Path, inputs: str | None, options: TuningOptions
    ) -> Task:
        outputs, reference = op.output_specs(workload), reference_hash(op, workload)
        check, limits = check_of(reference, tolerances(op, workload)), (options.timeout, options.build_timeout)
        return cls(Origin.of(op), workload, outputs, device, cache_dir, inputs, reference, check, *limits)

    def __reduce__(self) -> tuple[Any, ...]:
        """An enum's class may exist only once the op's file has run."""
        statics = self.workload.statics.values()
        values = (each for value in statics for each in (value if type(value) is tuple else [value]))
        origin = self.origin if any(isinstance(each, Enum) for each in values) else None
        return _unpickled, (origin, pickle.dumps(vars(self)))

    @property
    def log(self) -> TrialLog:
        return TrialLog(self.cache_dir, self.device.name, self.workload.op, self.workload.key)

    def load_op(self) -> Op:
        """In a worker. PyTorch's switches become those of a new process that has imported this op, and no other."""
        op = _load(self.origin)
        switches.write(_switches[self.origin.file])
        return op

    def request(self, op: Op, config: Config) -> Request:
        return Request(op, self.workload, config, self.device, self.outputs)

    def trial(
        self, config: Config, tried: Binary | str, status: str, time_us: float | None = None, message: str = ""
    ) -> Trial:
        """`tried` is the config's binary, or its program if it came to none."""
        program, built_with = (tried.program, tried.built_with) if isinstance(tried, Binary) else (tried, None)
        return Trial(config, status, time_us, message, code_of(program, self.inputs), self.check, built_with)


def _unpickled(origin: Origin | None, fields: bytes) -> Task:
    if origin is not None:
        _load(origin)
    return Task(**pickle.loads(fields))


@cache
def _load(origin: Origin) -> Op:
    switches.write(_switches.setdefault("", switches.read()))
    op = origin.load()
    _switches.setdefault(origin.file, switches.read())
    return op
