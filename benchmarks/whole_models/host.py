"""The host's time for one layer in a chain of 50, and for a call of a user's own op.

The tensors are small, so a card always keeps up. On a CPU the times include the arithmetic.
"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from plan import OWN_OP
from torch import Tensor, nn
from turns import Turn, in_turns, ratio_of, served_by

import autotune

_CHAIN = 50
_PASSES = ("forward", "recording", "both")
_OUR_KERNELS = {"on_miss": "default", "allow_torch": False}


def _layer_and_input(name: str, device: str) -> tuple[Callable[[], nn.Module], Tensor]:
    half, last = torch.bfloat16 if device == "cuda" else torch.float32, torch.channels_last
    if name == "batch norm":  # in float16, where PyTorch has cuDNN's
        shape, dtype = ((8, 64, 32, 32), torch.float16) if device == "cuda" else ((2, 64, 4, 4), half)
        return partial(nn.BatchNorm2d, 64), torch.randn(shape, dtype=dtype)
    if name == "linear":
        return partial(nn.Linear, 64, 64, dtype=half), torch.randn(64, 64, dtype=half)
    if name == "convolution":
        images = torch.randn(2, 32, 8, 8, dtype=half).to(memory_format=last)
        return lambda: nn.Conv2d(32, 32, 3, padding=1, bias=False, dtype=half).to(memory_format=last), images
    return partial(nn.Embedding, 100, 64), torch.randint(100, (64,))


def _chain(layers: nn.ModuleList, x: Tensor) -> Callable[[str], None]:
    """Embeddings cannot feed each other, so each looks up the same indices."""
    listed, leaves = list(layers), [*layers.parameters(), *[x] * x.requires_grad]
    is_chained, gradient = x.requires_grad, torch.ones_like(layers[0](x))

    def run(kind: str) -> None:
        with torch.set_grad_enabled(kind != "forward"):
            if is_chained:
                outputs = [x]
                for layer in listed:
                    outputs[0] = layer(outputs[0])
            else:
                outputs = [layer(x) for layer in listed]
        if kind == "both":
            torch.autograd.grad(outputs, leaves, [gradient] * len(outputs))

    return run


def _microseconds(turn: Turn, run: Callable[[], object], settings: dict[str, object]) -> float:
    with autotune.configure(**settings):
        turn.synchronize()
        start = time.perf_counter()
        run()
        return 1e6 * (time.perf_counter() - start) / _CHAIN


def measure(turn: Turn) -> None:
    if turn.job.name == OWN_OP:
        return _own_op(turn)
    make, x = _layer_and_input(turn.job.name, turn.job.device)
    plain = nn.ModuleList(make() for _ in range(_CHAIN)).to(turn.job.device)
    x = x.to(turn.job.device).requires_grad_(x.is_floating_point())
    with autotune.configure(on_miss="default"):  # with PyTorch allowed, the kernels are built side by side
        patched, unpatched = _chain(autotune.patch(copy.deepcopy(plain)), x), _chain(plain, x)
        patched("both")
    # "default settings" leaves untuned products and dense convolutions to PyTorch.
    rivals = {"torch": (unpatched, {}), "ours": (patched, _OUR_KERNELS), "default settings": (patched, {})}

    def warm_up() -> None:
        for kind in _PASSES * 2:
            for run, settings in rivals.values():
                _microseconds(turn, partial(run, kind), settings)

    warm_up()
    turn.wait_for_kernels()
    warm_up()
    turn.take()

    times = {}
    for kind in _PASSES:
        samplers = {name: partial(_microseconds, turn, partial(run, kind), its) for name, (run, its) in rivals.items()}
        times[kind] = in_turns(samplers, 0.6 if kind == "both" else 0.15)
    with autotune.configure(**_OUR_KERNELS):
        served = served_by(partial(patched, "both"))
    turn.tell(
        **ratio_of(times["both"]["ours"], times["both"]["torch"]),
        us={kind: {name: round(statistics.median(each[name]), 2) for name in rivals} for kind, each in times.items()},
        served_by=served,
    )


def _kernel(x, y, block):
    import tilelang.language as T

    size, dtype = x.numel, x.dtype

    @T.prim_func
    def main(x: T.Tensor((size,), dtype), y: T.Tensor((size,), dtype), out: T.Tensor((size,), dtype)):
        with T.Kernel(size // block, threads=128) as tile:
            for i in T.Parallel(block):
                out[tile * block + i] = x[tile * block + i] * y[tile * block + i]

    return main


def _own_op(turn: Turn) -> None:
    @autotune.op(autotune.Template(_kernel, space={"block": [256]}))
    def product(x: Tensor, y: Tensor) -> Tensor:
        return x * y

    x, y = torch.randn(2, 1024, device=turn.job.device)

    def calls(function: Callable[[Tensor, Tensor], Tensor]) -> None:
        for _ in range(_CHAIN):
            function(x, y)

    rivals = {"ours": product, "torch": torch.mul}
    samplers = {name: partial(_microseconds, turn, partial(calls, each), _OUR_KERNELS) for name, each in rivals.items()}
    samplers["ours"]()
    turn.wait_for_kernels()
    turn.take()
    times = in_turns(samplers, 0.3)
    turn.tell(us={"forward": {name: round(statistics.median(each), 2) for name, each in times.items()}})
