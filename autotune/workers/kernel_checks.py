"""Reads what the author of a `@tilelang.autotune` kernel said about checking it, for a runner that has no kernel."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from ..backends.request import Request
from ..checking.existing import KernelChecks
from ..core.device import Device
from ..core.workload import Workload
from ..definition.existing import check_options
from ..definition.op import Op


def with_kernel_checks(op: Op, workload: Workload, device: Device) -> tuple[Op, list[KernelChecks]]:
    """The op with `supply_prog` as its generator, unless it has its own; and its kernels' further references."""
    checks = []
    for template in op.serving(workload, device):
        options = check_options(kernel := template.tilelang_tuned())
        if kernel and op.tolerance is None and not {"rtol", "atol"} & options.keys():
            checks.append(
                KernelChecks(advice="; rtol and atol of 0.01 count as not given, so state those in tolerance=")
            )
        if not {"ref_prog", "supply_prog"} & options.keys():
            continue
        config = next(
            (each for each in op.space(workload, device) if op.template_of(each, device.kind) is template), None
        )
        if config is None:
            continue
        program = Request.of(op, workload, config, device).program
        inputs = [slot for slot in program.slots if slot in op.names]
        outputs = program.outputs or [slot for slot in program.slots if slot in op.output_names]
        checks.append(KernelChecks(inputs, outputs, options.get("ref_prog"), options.get("manual_check_prog")))
        if "supply_prog" in options and not op.inputs:
            op = copy.copy(op)
            supplied = [slot for slot in program.slots if slot not in program.outputs]
            op.inputs = {"supplied": partial(_supply, options["supply_prog"], supplied)}
    return op, checks


def _supply(supply_prog: Callable[..., Any], slots: list[str], workload: Workload, **values: Any) -> dict[str, Any]:
    from tilelang import tvm
    from tilelang.engine.param import KernelParam

    def described(slot: str) -> KernelParam:
        spec = workload.tensors.get(slot) or next(iter(workload.present.values()))
        return KernelParam(tvm.DataType(spec.dtype), [] if slot in workload.scalars else list(spec.shape))

    supplied = supply_prog([described(slot) for slot in slots])
    return {slot: value for slot, value in zip(slots, supplied, strict=False) if slot in values}
