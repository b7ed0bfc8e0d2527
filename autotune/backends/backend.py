"""What a back end provides."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ..errors import CompilerMissingError

if TYPE_CHECKING:
    from ..device import Device
    from .lowering import Lowered
    from .request import Descriptor


class Backend(Protocol):
    FLAGS: tuple[str, ...]
    PASS_CONFIGS: dict[str, Any]
    TAKES_POINTERS: bool  # if not, a loaded function takes tensors

    def require_compiler(self) -> None:
        """Raise `CompilerMissingError` unless kernels can be built here."""

    def context(self, device: Device) -> Any:
        """TileLang's back-end context."""

    def compile(self, kernels: Sequence[Lowered], library: Path) -> list[str]:
        """Build kernels that share their options into one library, and give the source of each."""

    def load(self, library: Path, descriptor: Descriptor) -> Callable[..., Any]: ...


def host_compiler() -> str:
    for name in filter(None, (os.environ.get("CXX"), "g++", "clang++", "c++")):
        if path := shutil.which(name):
            return path
    raise CompilerMissingError(
        "building a kernel needs a C++ compiler, and none is on PATH: install g++ (`apt install g++`) or set CXX"
    )
