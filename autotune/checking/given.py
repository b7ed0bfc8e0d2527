"""The values of a user's own tensors, in a form that a worker can read. They are never written to a disk here."""

from __future__ import annotations

import hashlib
import io
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Protocol

import torch

from ..core.workload import TensorSpec, Workload, digest
from ..definition.op import Op
from .tensors import Aliases, aliases_of, unexpanded

Kept = Literal["none", "integers", "all"]
"""The given tensors that stay as they are in every case of the check, since other values might be invalid."""

GIVEN = "given"
"""The name of the case that has the user's own values."""
AS_GIVEN = (GIVEN, f"{GIVEN}-again")  # so that they meet both poisons

_CHUNK_BYTES = 64 << 20


class GivenTensors(Protocol):
    """It pickles without its values."""

    @property
    def digest(self) -> str:
        """Of the values, the aliasing and the run-time scalars, any of which may change a time."""

    @property
    def aliases(self) -> Aliases: ...

    def read(self, name: str) -> torch.Tensor:
        """On the CPU. An expanded dimension may have the size 1."""


def knows_valid_inputs(op: Op) -> bool:
    return bool(op.inputs) or all(template.is_built_in for template in op.templates)


def least_kept(op: Op, workload: Workload) -> Kept:
    """Lengths, page tables and masks cannot be drawn at random, unless the op says how."""
    if op.cases and set(op.cases) <= set(AS_GIVEN):
        return "all"
    dtypes = (spec.torch_dtype for spec in workload.present.values())
    has_integers = not all(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    return "integers" if has_integers and not knows_valid_inputs(op) else "none"


def chunks(tensor: torch.Tensor) -> Iterator[Any]:
    """Its bytes in row-major order. A piece at a time, so that a large tensor is never held twice."""
    if tensor.nbytes <= _CHUNK_BYTES:
        copy = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        copy.view(tensor.shape).copy_(tensor)
        yield copy.view(torch.uint8).numpy()
    elif len(tensor) == 1:
        yield from chunks(tensor[0])
    else:
        for part in tensor.split(max(_CHUNK_BYTES // tensor[0].nbytes, 1)):
            yield from chunks(part)


def _spec(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec.of(tensor, tensor.data_ptr())


def digest_of(workload: Workload, aliases: Aliases, content: str) -> str:
    return digest([workload.present, workload.scalars, aliases, content])


def keep_out_of_core_dumps() -> None:
    """For a process in which a kernel may crash beside the user's values."""
    with suppress(OSError):
        Path("/proc/self/coredump_filter").write_text("0")


class MemoryFile:
    """A file in no folder, which goes with its process however that ends. The same user's processes can open `path`."""

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("autotune")
        os.fchmod(self._descriptor, 0o600)
        self.path = f"/proc/{os.readlink('/proc/self')}/fd/{self._descriptor}"
        self._close = weakref.finalize(self, os.close, self._descriptor)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path}

    def writer(self) -> io.BufferedWriter:
        return open(self._descriptor, "wb", closefd=False)

    def close(self) -> None:
        self._close()


class Snapshot:
    """A call's tensors as they are now. Workers can read it until it is closed or collected."""

    def __init__(self, workload: Workload, values: Mapping[str, Any]) -> None:
        tensors = {name: values[name].detach() for name in workload.present}
        # Tensors that are to get another layout can no longer overlap as they do.
        as_is = {name: each for name, each in tensors.items() if _spec(each) == workload.present[name]}
        self.aliases, self._file, content = aliases_of(as_is), MemoryFile(), hashlib.sha256()
        self._places: dict[str, tuple[int, torch.Size, torch.dtype]] = {}
        with self._file.writer() as file:
            for name, tensor in tensors.items():
                tensor = tensor[unexpanded(tensor)]
                self._places[name] = file.tell(), tensor.shape, tensor.dtype
                for chunk in chunks(tensor):
                    content.update(chunk)
                    file.write(chunk)
        self.digest = digest_of(workload, self.aliases, content.hexdigest())

    def read(self, name: str) -> torch.Tensor:
        offset, shape, dtype = self._places[name]
        flat = torch.empty(shape.numel(), dtype=dtype, device="cpu")
        with open(self._file.path, "rb") as file:
            file.seek(offset)
            if file.readinto(flat.view(torch.uint8).numpy().data) != flat.nbytes:
                raise OSError(f"the values of {name} are gone")
        return flat.view(shape)

    def close(self) -> None:
        self._file.close()
