"""Makes a kernel with clusters wait for the kernel before it.

TileLang allows every such launch to start early, as if it had asked for that. One that then does not call `pdl_sync`
may read what the kernel before it has yet to write. A check cannot show that, since it depends on that other kernel.
"""

from __future__ import annotations

from typing import Any

import tilelang.language as T
from tilelang import tvm

_WAITS = "has_cuda_pdl_sync"  # also drops `__restrict__`, with which nvcc may load before the wait


def waiting_for_earlier_launches(device_module: Any) -> Any:
    functions = {name: _waiting(function) for name, function in device_module.functions.items()}
    return tvm.IRModule(functions, attrs=device_module.attrs)


def _waiting(function: Any) -> Any:
    if "cluster_dims" not in function.attrs or function.attrs.get(_WAITS):
        return function
    body = tvm.tirx.SeqStmt([tvm.tirx.Evaluate(T.pdl_sync()), function.body])
    return function.with_body(body).with_attr(_WAITS, 1)
