"""A config's failure as `show` and `check` report it, with a line of Python that repeats it."""

from __future__ import annotations

import keyword
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from ..core.device import Device
from ..core.errors import DefinitionError
from ..core.literals import literal
from ..core.space import Config
from ..core.workload import FULL_ALIGNMENT, TensorSpec, Workload
from ..definition import registry
from ..definition.modes import MODES
from ..definition.op import Op
from ..dropin.calls import argument_from
from .record.imports import imports_of

# For each mode, the statements that turn it off and on. There is none where a new process has it so.
SWITCHES = {
    "tf32": ("", "torch.backends.cuda.matmul.fp32_precision = 'tf32'"),
    "conv_tf32": ("torch.backends.cudnn.conv.fp32_precision = 'ieee'", ""),
    "deterministic": ("", "torch.use_deterministic_algorithms(True)"),
    "cudnn_deterministic": ("", "torch.backends.cudnn.deterministic = True"),
}


@dataclass(frozen=True)
class Failure:
    config: Config
    cause: str  # a trial's status
    message: str
    repeat: str | None  # None if no other process could get hold of the op


def repeating_line(op: Op, workload: Workload, device: Device, config: Config, is_given: bool = False) -> str | None:
    """It needs nothing before it, since the check makes its own values; or else only the user's given tensors."""
    if op.call is not None:
        return repeating_drop_in_line(op.call, op.origin, device, config)
    try:
        sources = [] if registry.is_built_in(op) else imports_of(op)
    except DefinitionError:
        return None
    own = list(workload.present) if is_given else []
    # A call may have had to give an integer, as `add` asks of integer tensors, where the workload keeps a float.
    whole = {name: int(each) for name, each in workload.scalars.items() if type(each) is float and each.is_integer()}
    values = {name: whole.get(name, workload[name]) for name in op.names}
    arguments = _keywords({name: name if name in own else _argument(each, device) for name, each in values.items()})
    line = _line(_settings(op, workload, device), [op.name, *sources], config, arguments)
    return f"{line}  # with your own {', '.join(own)}" if own else line


def repeating_drop_in_line(call: Any, origin: str | None, device: Device, config: Config) -> str | None:
    """For a function that TileLang's decorator has tuned. The call is read from a file, so it is written as data."""
    try:
        file, name, module = Path(origin or ""), call["function"], call["module"]
        sources = [f"{file.parents[_depth(file, module)]}/", f"{module}:{name}"] if module else [f"{file}:{name}"]
        values = {name: argument_from(each) for name, each in call["arguments"].items()}
        arguments = _keywords({name: _argument(each, device) for name, each in values.items()})
    except (LookupError, TypeError, AttributeError, ValueError):
        return None
    settings = [f"torch.set_num_threads({int(device.units)})"] * (device.kind == "cpu")
    line = _line([*settings, "autotune.patch_tilelang()"], [name, *sources], config, arguments)
    return line + "  # under your own set_autotune_inputs(...)" * bool(call.get("has_inputs"))


def _depth(file: Path, module: str) -> int:
    return module.count(".") + (file.stem == "__init__")


def _line(settings: Iterable[str], loaded: Sequence[str], config: Config, arguments: str) -> str:
    knobs = _keywords({name: literal(value) for name, value in config.items()})
    call = f"autotune.load_op({', '.join(map(literal, loaded))}).with_config({knobs})({arguments})"
    return "; ".join(["import torch, autotune", *settings, call])


def _settings(op: Op, workload: Workload, device: Device) -> Iterator[str]:
    if device.kind == "cpu":
        yield f"torch.set_num_threads({int(device.units)})"
    dtypes = {spec.dtype for spec in workload.present.values()}
    for name in op.modes:
        matters = not MODES[name].dtypes or not dtypes.isdisjoint(MODES[name].dtypes)
        if matters and (statement := SWITCHES[name][bool(workload.statics[name])]):
            yield statement


def _keywords(sources: Mapping[str, str]) -> str:
    """A knob's name may be any text."""
    if all(map(_is_keyword_argument, sources)):
        return ", ".join(f"{name}={source}" for name, source in sources.items())
    return "**{" + ", ".join(f"{literal(name)}: {source}" for name, source in sources.items()) + "}"


def _is_keyword_argument(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and unicodedata.is_normalized("NFKC", name)


def _argument(value: Any, device: Device) -> str:
    if isinstance(value, TensorSpec):
        return _tensor(value, device)
    if isinstance(value, tuple):
        return f"({', '.join(_argument(item, device) for item in value)}{',' * (len(value) == 1)})"
    if isinstance(value, Enum):
        return literal(value.value if isinstance(value, int | float | str) else value.name)
    return str(value) if isinstance(value, torch.dtype) else literal(value)


def _tensor(spec: TensorSpec, device: Device) -> str:
    """Integers are zeros, since they may be indices."""
    is_random = spec.torch_dtype.is_floating_point and spec.itemsize > 1
    factory = f"torch.{'randn' if is_random else 'zeros'}"
    options = f"dtype={spec.torch_dtype}, device={literal(device.kind)}"
    if spec == spec.packed():
        return f"{factory}({literal(spec.shape)}, {options})"
    offset = spec.align % FULL_ALIGNMENT // spec.itemsize
    last = sum(max(size - 1, 0) * stride for size, stride in zip(spec.shape, spec.element_strides, strict=True))
    view = f"as_strided({literal(spec.shape)}, {literal(spec.element_strides)}, {offset})"
    return f"{factory}({offset + last + 1}, {options}).{view}"
