"""The built-in ops."""

from autotune_kernels import *  # noqa: F403
from autotune_kernels import __all__ as __all__
