"""For authors of layers. A model that is being watched or transformed must meet PyTorch's own ops."""

from .core.torch_private import dispatch_mode_count, is_func_wrapped, is_jit_tracing, version_of
from .runtime.fused_calls import FusedCall
from .runtime.watching import count_torch_call, is_fx_tracing, is_left_to_torch, is_traced, is_watched, unwatched

__all__ = [
    "FusedCall",
    "count_torch_call",
    "dispatch_mode_count",
    "is_func_wrapped",
    "is_fx_tracing",
    "is_jit_tracing",
    "is_left_to_torch",
    "is_traced",
    "is_watched",
    "unwatched",
    "version_of",
]
