"""The host's time for a patched `Linear` and `Conv2d` beside PyTorch's: where PyTorch serves them, and where we do."""

import copy
import json
import statistics
import time

import torch
from torch import nn

import autotune

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS, CALLS = 40, 20  # few calls at a time, so that the launch queue never fills
LAYERS = {"linear": (nn.Linear(64, 64), (8, 64)), "conv2d": (nn.Conv2d(8, 8, 3, bias=False), (1, 8, 8, 8))}


def per_call_us(call, layers: dict[str, nn.Module]) -> dict[str, float]:
    samples = {name: [] for name in layers}
    for _ in range(ROUNDS):
        for name, layer in layers.items():
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call(layer)
            samples[name].append(1e6 * (time.perf_counter() - start) / CALLS)
    return {name: round(statistics.median(each), 1) for name, each in samples.items()}


def measure(plain: nn.Module, shape: tuple[int, ...]) -> dict[str, dict[str, float]]:
    layers = {"patched": autotune.patch(copy.deepcopy(plain)), "plain": plain}
    x = torch.randn(shape, device=DEVICE, requires_grad=True)
    gradient = torch.ones_like(plain(x))
    with torch.no_grad():
        times = {"forward": per_call_us(lambda layer: layer(x), layers)}
    with torch.autocast(DEVICE, torch.bfloat16):
        lowered = x.bfloat16()  # as it comes from an earlier layer
        times["autocast, recording a gradient"] = per_call_us(lambda layer: layer(lowered), layers)
    times["forward and backward"] = per_call_us(
        lambda layer: torch.autograd.grad(layer(x), [x, *layer.parameters()], gradient), layers
    )
    return times


if __name__ == "__main__":
    for server, on_miss in (("torch", "torch"), ("kernels", "default")):
        with autotune.configure(on_miss=on_miss, allow_torch=server == "torch"):
            for name, (layer, shape) in LAYERS.items():
                print(json.dumps({"layer": name, "served_by": server, **measure(layer.to(DEVICE), shape)}), flush=True)
