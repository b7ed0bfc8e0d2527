"""The CUDA back end. A library holds the device code and TileLang's launch stubs, and is called through tvm-ffi."""

from __future__ import annotations

import ctypes
import importlib
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core import timeline
from ..definition.template import BUILT_IN
from . import callbacks, headers, lean_headers, resources
from .compilers import host_compiler, nvcc, tilelang_folder

if TYPE_CHECKING:
    from ..core.device import Device
    from .lowering import Lowered
    from .program import Descriptor

FLAGS: tuple[str, ...] = ()
PASS_CONFIGS: dict[str, Any] = {}
TAKES_POINTERS = False

_modules: dict[Path, Any] = {}  # a function does not keep its module alive


def require_compiler() -> str:
    path = nvcc()
    host_compiler()
    return path


def context(device: Device) -> Any:
    from tilelang.backend.module import create_backend_context

    return create_backend_context({"kind": "cuda", "arch": device.arch}, None, "tvm_ffi")


def compile(kernels: Sequence[Lowered], library: Path) -> tuple[list[str], list[str]]:
    from tilelang import tvm
    from tilelang.engine.lower import host_codegen

    def merged(modules: list[Any]) -> Any:
        functions = {name: function for module in modules for name, function in module.functions.items()}
        return tvm.IRModule(functions, attrs=modules[0].attrs)

    first = kernels[0]
    hosts = merged([kernel.host_module for kernel in kernels])
    for name, function in list(hosts.functions.items()):  # a library can have only one main function
        hosts[name] = function.without_attr("tirx.is_entry_func")
    with first.passes():
        module = host_codegen(hosts, first.context)
    device_code, log, read = _device_code(first, merged([kernel.device_module for kernel in kernels]), library)
    for kernel in kernels:
        kernel.descriptor["launches"] = resources.of_launches(kernel.device_module, log)
    module.import_module(device_code)
    with timeline.span("link"):
        module.export_library(str(library), fpack_imports=_embed_device_code, options=[*lean_headers.FOR_STUBS])
    header, *functions = re.split(r'(?=^extern "C" __global__)', device_code.inspect_source(), flags=re.MULTILINE)
    sources = [
        "".join([header, *(each for each in functions if kernel.descriptor["symbol"] in each)]) for kernel in kernels
    ]
    return sources, read


def _device_code(kernel: Lowered, module: Any, library: Path) -> tuple[Any, str, list[str]]:
    """With what ptxas has said, and the files that were read."""
    from tilelang.engine.lower import device_codegen, device_codegen_without_compile

    rule = library.with_suffix(".d")

    def compile_with(flags: list[str], stand_ins: dict[str, str]) -> tuple[Any, str, list[str]]:
        span = timeline.span("nvcc", functions=len(module.functions), lean_headers="-MD" not in flags)
        with span, kernel.passes(*flags), resources.assembler_log() as log:
            code = device_codegen(module, kernel.context)
        read = headers.listed_in(rule) if rule.exists() else []  # a callback may have stood in for nvcc
        return code, "\n".join(log), [stand_ins.get(path, path) for path in read]

    if _is_plain(kernel) and re.fullmatch(r"[\w/.-]+", str(rule)):  # -Xcompiler splits its value and quotes nothing
        with kernel.passes():
            source = device_codegen_without_compile(module, kernel.context).inspect_source()
        try:
            flags, stand_ins = lean_headers.flags_for(source, library.with_suffix(".include"))
            return compile_with([*flags, f"-Xcompiler=-MD,-MF,{rule}"], stand_ins)  # nvcc's -MD preprocesses twice
        except Exception as error:
            if not isinstance(error, OSError) and " error: " not in str(error):
                raise
    return compile_with(["-MD", "-MF", str(rule)], {})


def _is_plain(kernel: Lowered) -> bool:
    """A user's directives, headers or callbacks could test for what lean headers leave out, and silently differ."""
    has_headers = kernel.program.include_folders or any(
        re.search("include|-X|-optf|-file", each) for each in kernel.flags
    )
    return kernel.program.unshared in ([], [BUILT_IN]) and not (has_headers or callbacks.are_registered("cuda"))


def _embed_device_code(module: Any, is_system_library: bool, prefix: str, folder: str) -> str:
    """TVM writes it as a list of numbers, on which g++ spends over a second. As one string it costs nothing."""
    from tilelang import tvm

    source = tvm.get_global_func("runtime.ModulePackImportsToC")(module, is_system_library, prefix)

    def as_string(match: re.Match[str]) -> str:
        return '[] = "' + "".join(match[1].split()).replace(",", "").replace("0x", "\\x") + '";'

    path = Path(folder, "device_code.c")
    path.write_text(re.sub(r"\[\d+\] = \{([^}]*)\};", as_string, source), encoding="utf-8")
    return str(path)


def load(library: Path, descriptor: Descriptor) -> Callable[..., Any]:
    import tvm_ffi

    _load_runtime("libtvm_runtime.so")
    if descriptor["needs_tilelang"]:
        _load_runtime("libtilelang.so")
    if library not in _modules:
        _modules[library] = tvm_ffi.load_module(str(library))
    return _modules[library][descriptor["symbol"]]


def address_of(function: Any) -> int | None:
    return function.__chandle__() if hasattr(function, "__chandle__") else None


@cache
def _load_runtime(name: str) -> None:
    """Load one of TileLang's libraries without importing TileLang, which takes seconds."""
    if "tilelang" in sys.modules:
        return
    try:
        ctypes.CDLL(str(tilelang_folder() / "lib" / name), mode=ctypes.RTLD_GLOBAL)
    except OSError:  # a source build keeps its libraries elsewhere
        importlib.import_module("tilelang")
