"""PyTorch's global switches that can be part of a workload."""

import posix
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Mode(NamedTuple):
    read: Callable[[], bool]
    write: Callable[[bool], None]  # afterwards `read` gives this value; writing what it gave before undoes that
    dtypes: tuple[str, ...] = ()  # if given, the switch is off in a workload that has none of them


def _settings_of(operation: str) -> Any:
    return getattr(torch.backends.cudnn if operation == "conv" else torch.backends.cuda, operation)


def _public_precision(backend: str, operation: str) -> str:
    return _settings_of(operation).fp32_precision


# Every call reads its op's modes, and `torch.backends` and `os.environ` each take a microsecond. These lie behind them.
_precision = getattr(torch._C, "_get_fp32_precision_getter", _public_precision)
_cudnn_allows_tf32 = getattr(torch._C, "_get_cudnn_allow_tf32", None)
_cudnn_enabled = getattr(torch._C, "_get_cudnn_enabled", lambda: torch.backends.cudnn.enabled)
_cudnn_deterministic = getattr(torch._C, "_get_cudnn_deterministic", lambda: torch.backends.cudnn.deterministic)
_environment = posix.environ

_OVERRIDE = b"NVIDIA_TF32_OVERRIDE"  # at 0, cuBLAS and cuDNN are exact, whatever PyTorch asks of them
_despite_override: set[str] = set()  # modes that were turned on, since a TF32 workload is being checked or timed


def _survives_override(mode: str) -> bool:
    return _environment[_OVERRIDE] != b"0" or mode in _despite_override


def _matmul_tf32() -> bool:
    return _precision("cuda", "matmul") == "tf32" and (_OVERRIDE not in _environment or _survives_override("tf32"))


def _conv_tf32() -> bool:
    global _cudnn_allows_tf32
    if not _cudnn_enabled():  # PyTorch then convolves by matrix products
        is_asked = _precision("cuda", "matmul") == "tf32"
    elif _cudnn_allows_tf32 is None:
        is_asked = _precision("cuda", "conv") == "tf32"
    else:
        try:
            is_asked = _cudnn_allows_tf32()  # in a third of the time
        except RuntimeError:  # the program uses `fp32_precision`, which that older flag cannot express
            _cudnn_allows_tf32 = None
            return _conv_tf32()
    return is_asked and (_OVERRIDE not in _environment or _survives_override("conv_tf32"))


def _tf32_mode(name: str, read: Callable[[], bool]) -> Mode:
    def write(on: bool) -> None:
        _despite_override.discard(name)
        if on and _environment.get(_OVERRIDE) == b"0":
            _despite_override.add(name)
        if read() != on:  # else a setting that is inherited stays so
            operation = "conv" if name == "conv_tf32" and _cudnn_enabled() else "matmul"
            _settings_of(operation).fp32_precision = "tf32" if on else "ieee"

    return Mode(read, write, ("float32", "complex64"))


def _write_cudnn_deterministic(on: bool) -> None:
    torch.backends.cudnn.deterministic = on


MODES = {
    "tf32": _tf32_mode("tf32", _matmul_tf32),
    "conv_tf32": _tf32_mode("conv_tf32", _conv_tf32),
    "deterministic": Mode(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "cudnn_deterministic": Mode(_cudnn_deterministic, _write_cudnn_deterministic),
}
