"""What a template traces to. It is all that a build needs, and it can be sent to another process."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..core.device import Device
from . import headers

FLAGS = "tl.device_compile_flags"

Descriptor = dict[str, Any]
"""How to call a binary: its `symbol`, and for each of its `params` the `slot` that fills it, its dtype and shape.

One for a card also has `launches`: what each of its device functions takes of the card, as resources.py describes.
"""


@dataclass(eq=False)
class Program:
    function: Any  # the `prim_func`, which TVM pickles as JSON
    op: str
    device: Device
    slots: list[str]  # the argument, output or scratch buffer behind each parameter
    pass_configs: dict[str, Any] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    key: str = ""
    binary_key: str = ""
    outputs: list[str] = field(default_factory=list)  # the slots that the kernel marks as its results
    unshared: list[str] = field(default_factory=list)  # C that could change the kernels compiled beside it
    variables: list[str] = field(default_factory=list)  # their names, which C may not all accept

    @property
    def include_folders(self) -> list[str]:
        return headers.split_flags(self.flags)[0]
