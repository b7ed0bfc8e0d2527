"""One config of one workload, as something to trace and build."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..core.device import Device
from ..core.errors import BuildError
from ..core.space import Config, config_key
from ..core.versions import build_versions
from ..core.workload import TensorSpec, Workload, digest
from ..definition.op import STRATEGY, Op
from ..definition.template import Template
from . import BACKENDS
from .program import Program


@dataclass(frozen=True, eq=False)
class Request:
    op: Op
    workload: Workload
    config: Config
    device: Device
    outputs: Mapping[str, TensorSpec | None]

    @classmethod
    def of(cls, op: Op, workload: Workload, config: Config, device: Device) -> Request:
        return cls(op, workload, config, device, op.output_specs(workload))

    @cached_property
    def name(self) -> Hashable:
        """Equal for requests of one kernel, and known without a trace."""
        return self.op, self.workload.key, config_key(self.config), self.device

    @cached_property
    def template(self) -> Template:
        template = self.op.template_of(self.config, self.device.kind)
        if template is None:
            raise BuildError(f"{self.op.name} has no {self.device.kind} template for the config {self.config}")
        return template

    @property
    def knobs(self) -> Config:
        return {name: value for name, value in self.config.items() if name != STRATEGY}

    @cached_property
    def sizes(self) -> Mapping[str, Any]:
        """What a generic kernel is told at run time."""
        return self.template.run_time_sizes(self.workload, self.device, self.knobs)

    @cached_property
    def program(self) -> Program:
        """Traces the template, which imports TileLang."""
        from .elaborate import trace

        return trace(self)

    def binary_key(self, program: str) -> str:
        return binary_key(program, self.op.name, self.device, self.template.scratch)


def binary_key(program: str, op: str, device: Device, scratch: Sequence[str] = ()) -> str:
    """Binaries of one key differ only in the headers, the compiler and the callbacks that they were built with."""
    backend = BACKENDS[device.kind]
    return digest([program, op, scratch, [backend.FLAGS, backend.PASS_CONFIGS, device.arch, build_versions()]])
