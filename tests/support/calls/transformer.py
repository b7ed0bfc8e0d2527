from dataclasses import replace

import torch
from conformance import Call, any_layout

from autotune import ops

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def by_matrix(input, cos, sin, interleaved=False):
    """Owes nothing to the op's own reference."""
    size = input.shape[-1]
    firsts = torch.arange(0, size, 2) if interleaved else torch.arange(size // 2)
    seconds = firsts + (1 if interleaved else size // 2)
    turn = torch.zeros(size, size, dtype=torch.float64, device=input.device)
    turn[seconds, firsts], turn[firsts, seconds] = -1, 1
    wide = input.double()
    return (wide * cos + wide @ turn * sin).to(torch.promote_types(input.dtype, cos.dtype))


def draw(rng, device):
    for index in range(6):
        dtype, size = FLOATS[index % 3], rng.choice([2, 6, 16, 40, 64])
        shape = [rng.choice([1, 2, 3, 7]) for _ in range(rng.randint(0, 3))]
        table = [*(rng.choice([each, 1]) for each in shape[rng.randint(0, len(shape)) :]), size]
        x = any_layout(torch.randn(*shape, size, device=device).to(dtype), rng).requires_grad_()
        angles = torch.randn(2, *table, device=device).to(rng.choice([dtype, torch.float32]))
        cos, sin = (any_layout(each, rng).detach().requires_grad_(index == 3) for each in angles)
        yield Call(ops.rotary_embedding, by_matrix, (x, cos, sin), {"interleaved": index % 2 == 1}, same_strides=False)


def resized(entry, rng):
    """The last size stays even."""
    values, last = entry.op.facts(entry.workload), 2 * rng.choice([1, 3, 8, 20, 32])
    sizes = {size: rng.randint(1, 2 * size) if size > 1 else 1 for size in sorted({1, *values["input"].shape})}
    for name, spec in entry.workload.present.items():
        values[name] = replace(spec, shape=[*(sizes[size] for size in spec.shape[:-1]), last], strides=None)
    return entry.op.workload(values)
