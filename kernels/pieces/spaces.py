"""Where the built-in search spaces are installed."""

import importlib
from pathlib import Path


def space_file(family: str) -> Path:
    folder = importlib.import_module("autotune_kernels.search_spaces").__path__[0]
    return Path(folder, f"{family}.yaml")
