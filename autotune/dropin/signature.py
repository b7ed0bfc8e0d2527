"""A kernel's parameters, as its program declares them, and the tensors that they stand for in one call."""

from __future__ import annotations

import keyword
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from tilelang import tvm

from ..backends import names
from ..backends.access import WRITE, accesses, holding_addresses, may_be_workspaces
from ..backends.lowering import describe_parameters
from ..core.errors import ArgumentError, DefinitionError, UnsupportedError
from ..core.workload import TensorSpec
from ..runtime.fallback import obstacle_in
from ..runtime.steps import dynamic_sizes, evaluate_size

Declared = Sequence[Mapping[str, Any]]
"""Each parameter's `slot` and `dtype`, and a tensor's `shape` and `strides`, as in a binary's descriptor."""

HOW_TO_SUPPLY = "give it inputs with set_autotune_inputs(...) or supply_prog"


class ShapeError(ArgumentError):
    """A tensor has another shape than a config declares."""


class NoInputsError(ArgumentError):
    """The kernel's inputs cannot be generated."""


@dataclass(frozen=True)
class Shapes:
    """What the parameters come to in one call."""

    specs: dict[str, TensorSpec]  # inputs and outputs, in the layouts that the kernel takes
    scalars: dict[str, Any]
    sizes: dict[str, int]  # the dynamic ones


@dataclass(frozen=True)
class Signature:
    """Names are those of the parameters, changed where an op could not have them."""

    kernel: str
    declared: Declared
    inputs: list[str]  # what a caller passes, in order
    outputs: list[str]  # what the call allocates and returns
    access: dict[str, int]
    dropped: list[int]  # the places of pointers that the kernel never uses, for which a caller passes None
    workspaces: list[str]  # what these hold in the end may be each config's own affair

    @classmethod
    def of(cls, kernel: str, function: Any, out_idx: Any, taken: Collection[str]) -> Signature:
        slots: list[str] = []
        for param in function.params:
            slots.append(free_name(function.buffer_map.get(param, param).name, [*taken, *slots]))
        names.tell_sizes_apart(function.buffer_map[each] for each in function.params if each in function.buffer_map)
        declared, access = describe_parameters(function, slots), dict(zip(slots, accesses(function), strict=True))
        dropped = [place for place, each in enumerate(declared) if each["dtype"] == "handle"]
        if used := [slots[place] for place in dropped if access[slots[place]]]:
            raise UnsupportedError(
                f"{kernel}: autotune cannot check {used[0]}, a bare pointer; give it a shape with T.make_tensor"
            )
        if tables := [slots[place] for place in holding_addresses(function)]:
            raise UnsupportedError(f"{kernel}: autotune cannot check {tables[0]}, whose addresses no worker can follow")
        outputs = [slots[place] for place in _places(kernel, function, out_idx)]
        if scalar := next((each["slot"] for each in declared if each["slot"] in outputs and "shape" not in each), None):
            raise ArgumentError(f"{kernel}: out_idx names {scalar}, which is no tensor")
        kept = [each for place, each in enumerate(declared) if place not in dropped]
        inputs = [slot for slot in slots if slot not in outputs]
        return cls(kernel, kept, inputs, outputs, access, dropped, list(compress(slots, may_be_workspaces(function))))

    @property
    def tensors(self) -> list[str]:
        return [each["slot"] for each in self.declared if "shape" in each and each["slot"] in self.inputs]

    @property
    def written(self) -> list[str]:
        """Of the tensors that a caller passes."""
        return [name for name in self.tensors if self.access[name] & WRITE]

    @property
    def results(self) -> list[str]:
        """The tensors in which right configs agree."""
        return [name for name in (*self.outputs, *self.written) if self.access[name] and name not in self.workspaces]

    @property
    def unused(self) -> list[str]:
        """Another config may use one as a workspace."""
        return [name for name in self.tensors if not self.access[name]]

    def trimmed(self, function: Any) -> Any:
        if not self.dropped:
            return function
        params = [param for place, param in enumerate(function.params) if place not in self.dropped]
        return tvm.tirx.PrimFunc(params, function.body, function.ret_type, function.buffer_map, function.attrs)

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        if len(values) != len(self.inputs):
            wanted = f"{len(self.inputs)} inputs ({', '.join(self.inputs)})"
            raise ArgumentError(f"{self.kernel} takes {wanted}, but {len(values)} are given")
        named = dict(zip(self.inputs, values, strict=True))
        for name, dtype in self._in_any_bytes.items():
            if isinstance(named[name], torch.Tensor) and named[name].dtype in (torch.int8, torch.uint8):
                named[name] = named[name].view(dtype)
        return named

    @cached_property
    def _in_any_bytes(self) -> dict[str, torch.dtype]:
        """TileLang takes bytes for booleans, and for numbers of which several share a byte."""
        inputs = (each for each in self.declared if each["slot"] in self.tensors)
        loose = (each for each in inputs if each["dtype"] == "bool" or each.get("packed"))
        return {each["slot"]: getattr(torch, each["dtype"]) for each in loose}

    def shapes(self, declared: Declared, values: Mapping[str, Any] | None) -> Shapes:
        """Raises `ArgumentError` unless the values suit a config that has these parameters."""
        scalars = {each["slot"]: self._scalar(each, values) for each in declared if "shape" not in each}
        given = {name: spec for name in self.tensors if values and (spec := self._spec(name, values[name]))}
        ranked = [each for each in declared if "shape" in each and each["slot"] in given]
        sizes = dynamic_sizes([each for each in ranked if len(each["shape"]) == given[each["slot"]].ndim], given)
        known = sizes | {name: value for name, value in scalars.items() if type(value) is int}
        specs = {}
        for each in (each for each in declared if "shape" in each):
            name, found = each["slot"], given.get(each["slot"])
            try:
                shape, strides = ([evaluate_size(size, known) for size in each[key]] for key in ("shape", "strides"))
            except DefinitionError as error:
                if values is None:
                    raise NoInputsError(f"{self.kernel}: {name} has a dynamic size, so {HOW_TO_SUPPLY}") from None
                raise ArgumentError(f"{self.kernel}: for {name}, {error}") from None
            specs[name] = TensorSpec(tuple(shape), each["dtype"], tuple(strides) or None)
            if found and (found.shape, found.dtype) != (specs[name].shape, each["dtype"]):
                wanted = f"{each['dtype']}{shape}, not {found.dtype}{list(found.shape)}"
                raise ShapeError(f"{self.kernel}: {name} must be {wanted}")
        return Shapes(specs, scalars, sizes | {name: known[name] for name in self.sizing_scalars})

    @property
    def sizing_scalars(self) -> list[str]:
        """The scalars that are also a tensor's size."""
        sizes = repr([each.get("shape") for each in self.declared])
        return [each["slot"] for each in self.declared if "shape" not in each and repr(each["slot"]) in sizes]

    def _spec(self, name: str, value: Any) -> TensorSpec | None:
        if value is None and name in self.unused:
            return None
        if not isinstance(value, torch.Tensor):
            raise ArgumentError(f"{self.kernel}: {name} must be a tensor, not {type(value).__name__}")
        if obstacle := "meta tensors" if value.is_meta else obstacle_in(value):
            raise UnsupportedError(f"{self.kernel} cannot take this {name}: no kernel can read {obstacle}")
        return TensorSpec.of(value)

    def _scalar(self, declared: Mapping[str, Any], values: Mapping[str, Any] | None) -> float | int:
        name = declared["slot"]
        if values is None:
            raise NoInputsError(f"{self.kernel}: no value can be guessed for the scalar {name}, so {HOW_TO_SUPPLY}")
        try:
            return (float if "float" in declared["dtype"] else int)(values[name])
        except (TypeError, ValueError, RuntimeError):
            raise ArgumentError(f"{self.kernel}: {name} must be a number, not {type(values[name]).__name__}") from None


def free_name(name: str, taken: Collection[str]) -> str:
    name = name if name.isidentifier() and not name.startswith("_") else f"x{name}" if name.isidentifier() else "x"
    while name in taken or keyword.iskeyword(name):
        name += "_"
    return name


def _places(kernel: str, function: Any, out_idx: Any) -> list[int]:
    marked, count = (function.attrs or {}).get("tilelang_out_idx"), len(function.params)
    given = [int(each) for each in marked] if marked else out_idx
    places = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, int) and -count <= each < count for each in places):
        raise ArgumentError(f"{kernel}: out_idx is {out_idx!r}, and the kernel has {count} parameters")
    return list(dict.fromkeys(each % count for each in places))
