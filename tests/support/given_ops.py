"""Ops for which random inputs are invalid. On a CPU some configs sleep, so which is slower is certain."""

import signal

import tilelang.language as T
import torch
from torch import Tensor

import autotune
from autotune import Template

WAYS = ["by_length", "fixed", "positive_only", "short_only"]
LONG, SHORT = [0, 40, 41, 50, 64], [0, 1, 3, 8, 10]


def segments_kernel(values, offsets, device, way):
    size, count = values.shape[0], offsets.numel - 1

    @T.prim_func
    def main(
        values: T.Tensor((size,), "float32"),
        offsets: T.Tensor((count + 1,), "int32"),
        out: T.Tensor((count,), "float32"),
    ):
        with T.Kernel(1, threads=32):
            if device.kind == "cpu":
                T.call_extern("int32", "usleep", {"by_length": 200 * offsets[1], "fixed": 2500}.get(way, 0))
            for row in T.Parallel(count):
                out[row] = 0
                for i in T.serial(T.min(offsets[row + 1] - offsets[row], 8 if way == "short_only" else size)):
                    value = values[offsets[row] + i]
                    out[row] += T.max(value, 0) if way == "positive_only" else value

    return main


def segments_op(name, ways, **options):
    @autotune.op(Template(segments_kernel, space={"way": ways}), name=name, tolerance=1e-3, **options)
    def segment_sums(values: Tensor, offsets: Tensor) -> Tensor:
        """Unless the offsets ascend, the kernels give something else."""
        sums = torch.nn.functional.pad(values.cumsum(0), (1, 0))[offsets.long()]
        return sums[1:] - sums[:-1]

    return segment_sums


segment_sums = segments_op("segment_sums", WAYS[:3])
hasty_sums = segments_op("hasty_sums", ["fixed", "short_only"])


def segments(offsets, size=64, device="cpu"):
    """The values are positive, and the same each time."""
    values = torch.rand(size, generator=torch.Generator().manual_seed(0))
    return values.to(device), torch.tensor(offsets, dtype=torch.int32, device=device)


def last_kernel(x):
    size = x.numel

    @T.prim_func
    def main(x: T.Tensor((size,), "float32"), out: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(1):
                out[i] = x[size - 1]

    return main


@autotune.op(Template(last_kernel), autocast="float32")
def greatest_of_sorted(x: Tensor, trials: int = 1) -> Tensor:
    return x.amax(0, keepdim=True)


def push_kernel(stack, source, way):
    """It traps on a full stack. Going `up` is wrong if `source` is a part of the stack that is being written."""
    size, count = stack.numel, source.numel

    @T.prim_func
    def main(stack: T.Tensor((size,), "float32"), top: T.Tensor((1,), "int32"), source: T.Tensor((count,), "float32")):
        with T.Kernel(1, threads=32):
            for _ in T.Parallel(1):
                if top[0] + count > size:
                    T.call_extern("int32", "raise", int(signal.SIGABRT))
                for step in T.serial(count):
                    i = count - 1 - step if way == "down" else step
                    stack[top[0] + i] = source[i]
                top[0] += count

    return main


@autotune.op(
    Template(push_kernel, space={"way": ["up", "down"]}, device="cpu", strided=True),
    mutates=["stack", "top"],
    outputs={},
)
def push(stack: Tensor, top: Tensor, source: Tensor) -> None:
    stack[int(top) : int(top) + len(source)] = source.clone()
    top += len(source)
