"""The safetensors file that a row names in `tensors`. It has each tensor argument under its name."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..checking.given import chunks, digest_of
from ..checking.tensors import Aliases, aliases_of, unexpanded
from ..core.errors import ManifestError
from ..core.text import printable
from ..core.workload import FULL_ALIGNMENT, TensorSpec, Workload, dtype_name

_ALIASES = "autotune.aliases"


def write_tensors(path: Path, workload: Workload, values: Mapping[str, Any]) -> None:
    """Only the elements that the call can see: not the rest of the storage that a view lies in."""
    tensors = {name: values[name].detach() for name in workload.present}
    groups = [
        {name: {"offset": offset, **workload.present[name].to_json()} for name, offset in group.items()}
        for group in aliases_of(tensors)
    ]
    parts = {name: tensor[unexpanded(tensor)] for name, tensor in tensors.items()}
    dense = {name: torch.empty(each.shape, dtype=each.dtype, device="cpu").copy_(each) for name, each in parts.items()}
    save_file(dense, path, {_ALIASES: json.dumps(groups)})


@dataclass(eq=False)
class TensorFile:
    """`GivenTensors`. It is opened when first needed, so a command that runs nothing does without the user's data."""

    path: Path
    workload: Workload
    row: str  # its place and name, for errors

    @cached_property
    def digest(self) -> str:
        """Raises `ManifestError` unless the file has the row's tensors."""
        specs, content = self.workload.present, hashlib.sha256()
        with self._opened() as file:
            names = set(file.keys())
        if missing := [name for name in specs if name not in names]:
            raise self._error(f"has no {missing[0]}, but only {', '.join(sorted(names)[:8]) or 'a header'}")
        if left_out := sorted(names.intersection(self.workload.tensors) - specs.keys()):
            raise self._error(f"has {left_out[0]}, which the row leaves out")
        for name in specs:
            for chunk in chunks(self.read(name)):
                content.update(chunk)
        return digest_of(self.workload, self.aliases, content.hexdigest())

    @cached_property
    def aliases(self) -> Aliases:
        with self._opened() as file:
            text = (file.metadata() or {}).get(_ALIASES, "[]")
        try:
            return [{name: self._offset(name, **each) for name, each in group.items()} for group in json.loads(text)]
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise self._error("has a damaged note of which tensors share memory") from None

    def _offset(self, name: str, /, offset: int, **layout: Any) -> int:
        spec, address = self.workload.present[name], offset | FULL_ALIGNMENT
        if layout != spec.to_json():
            raise self._error(f"has {name} as {layout} in memory that it shares, and the row has {spec.to_json()}")
        if offset < 0 or address & -address != spec.align:
            raise ValueError
        return offset

    def read(self, name: str) -> torch.Tensor:
        with self._opened() as file:
            tensor = file.get_tensor(name)
        spec = self.workload.present[name]
        if dtype_name(tensor.dtype) != spec.dtype or tuple(tensor.shape) not in (spec.shape, _unexpanded_shape(spec)):
            found = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
            raise self._error(f"has {name} as {found}, and the row has {spec.dtype}{list(spec.shape)}")
        return tensor[tuple(map(slice, _unexpanded_shape(spec)))]

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            if not self.path.is_file():
                raise self._error("does not exist" if not self.path.exists() else "is not a file")
            stamp = (stat := self.path.stat()).st_size, stat.st_mtime_ns
            if vars(self).setdefault("_stamp", stamp) != stamp:  # its trials would go under the old values' name
                raise self._error("has changed during this run")
            with safe_open(self.path, "pt") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise self._error(f"cannot be read as safetensors: {error}") from None

    def _error(self, problem: str) -> ManifestError:
        return ManifestError(printable(f"{self.row}: its file of tensors, {self.path}, {problem}"))


def _unexpanded_shape(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(
        size if stride else min(size, 1) for size, stride in zip(spec.shape, spec.element_strides, strict=True)
    )
