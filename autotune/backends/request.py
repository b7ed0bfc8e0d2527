"""One config of one workload as something to build, and the identity of the resulting binary."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..definition.op import STRATEGY, Op
from ..definition.template import Template
from ..device import Device
from ..errors import BuildError
from ..space import Config
from ..versions import version_of
from ..workload import TensorSpec, Workload, digest
from . import BACKENDS

Descriptor = dict[str, Any]
"""How to call a binary: its `symbol`, and for each of its `params` the `slot` that fills it, its dtype and shape."""


@dataclass(frozen=True, eq=False)
class Request:
    op: Op
    workload: Workload
    config: Config
    device: Device
    outputs: Mapping[str, TensorSpec | None]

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
    def key(self) -> str:
        backend = BACKENDS[self.device.kind]
        inputs = self.template.kernel_inputs(self.workload, self.device, self.knobs)
        fixed = not (self.op.dynamic or self.template.generic)
        return digest(
            {
                "template": self.template.hash,
                "inputs": {**inputs, "device": {**self.device.to_json(), "model": None}},
                "slots": [self.op.names, self.op.output_names, self.outputs if fixed else None],
                "options": [backend.FLAGS, backend.PASS_CONFIGS],
                "versions": [version_of("tilelang"), version_of("apache-tvm-ffi")],
            }
        )
