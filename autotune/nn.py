"""PyTorch's layers, on the built-in ops."""

from autotune_kernels.layers import *  # noqa: F403
from autotune_kernels.layers import __all__ as __all__
