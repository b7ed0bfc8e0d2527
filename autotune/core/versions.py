"""Versions of the software behind a result, read without importing it."""

import platform
from functools import cache
from importlib import metadata

import torch


@cache
def version_of(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "unknown"


def build_versions() -> list[str]:
    return [version_of("tilelang"), version_of("apache-tvm-ffi")]


def all_versions() -> dict[str, str | None]:
    return {
        "autotune": version_of("tilelang-autotune"),
        "tilelang": version_of("tilelang"),
        "tvm_ffi": version_of("apache-tvm-ffi"),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
    }
