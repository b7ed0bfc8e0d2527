import torch
import torch.nn.functional as F
from autotune_kernels.embedding.definition import qat_embedding, qat_embedding_bag
from conformance import Call, any_layout
from torch.ao.quantization import default_embedding_fake_quant

from autotune import ops

_CLOSE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def _in_float32(function):
    """On a CPU, PyTorch sums 16-bit gradients in 16 bits."""

    def widened(input, weight, per_sample_weights=None, **options):
        factors = {} if per_sample_weights is None else {"per_sample_weights": per_sample_weights.float()}
        return function(input, weight.float(), **factors, **options).to(weight.dtype)

    return widened


def _quantized(function):
    return lambda input, weight, **options: function(
        input, default_embedding_fake_quant().to(weight.device)(weight), **options
    )


def _calls(rng, device, ours, theirs, dtypes, bags=None, weighted=False, **options):
    """One table and several batches, which share its kernels."""
    rows, dtype, index = rng.randint(2, 60), rng.choice(dtypes), rng.choice([torch.int32, torch.int64])
    weight = any_layout(torch.randn(rows, rng.choice([1, 8]) * rng.randint(1, 20), device=device).to(dtype), rng)
    options["padding_idx"] = rng.choice([None, rng.randrange(-rows, rows)])
    ranks = {None: [0, 1, 3], "rows": [2] * 3, "offsets": [1] * 3}[bags]
    closed = bags == "offsets" and rng.random() < 0.5
    for rank in ranks:
        shape = [rng.randint(1, 300 if rank == 1 else 9) for _ in range(rank)]
        input, more = any_layout(torch.randint(rows, shape, dtype=index, device=device), rng), {}
        if bags == "offsets":
            edges = [0, *sorted(rng.choices(range(shape[0] + 1), k=rng.randint(0, 40))), *shape[:closed]]
            more = {"offsets": torch.tensor(edges, dtype=index, device=device), "include_last_offset": closed}
        if weighted:
            more["per_sample_weights"] = torch.randn(shape, device=device).to(dtype).requires_grad_()
        close = dict.fromkeys(("rtol", "atol"), _CLOSE[dtype])
        yield Call(ours, theirs, (input, weight.requires_grad_()), options | more, close, close)


def draw(rng, device):
    floats, single = list(_CLOSE), [torch.float32]
    lookup, bag = (ops.embedding, _in_float32(F.embedding)), (ops.embedding_bag, _in_float32(F.embedding_bag))
    for _ in range(2 if device == "cuda" else 1):
        yield from _calls(rng, device, *lookup, floats, scale_grad_by_freq=rng.random() < 0.5)
        yield from _calls(rng, device, *bag, floats, "offsets", mode="sum", weighted=True)
        yield from _calls(rng, device, *bag, floats, "rows", mode="max")
        yield from _calls(rng, device, *bag, single, "offsets", mode="mean", sparse=True)
        yield from _calls(rng, device, qat_embedding, _quantized(F.embedding), single, "rows", sparse=True)
        yield from _calls(rng, device, qat_embedding_bag, _quantized(F.embedding_bag), single, "offsets", mode="mean")
