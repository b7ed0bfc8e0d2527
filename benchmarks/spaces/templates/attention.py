"""Attention with an online softmax, on tensors of (batch, heads, length, width). The tiles must divide the length."""

import math

import tilelang.language as T
import torch

import autotune

SPACE = {
    "block_q": [64, 128, 256],
    "block_kv": [32, 64, 128, 256],
    "stages": [1, 2, 3],
    "threads": [128, 256, 512],
    "last_first": [False, True],  # the last queries see the most keys under a causal mask
    "staged": [False, True],  # the result goes out through shared memory
}


def online(q, causal, block_q, block_kv, stages, threads, last_first, staged):
    shape, dtype = q.shape, q.dtype
    batch, heads, length, width = shape
    tiles = length // block_q
    scale = math.log2(math.e) / math.sqrt(width)
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        q: T.Tensor(shape, dtype), k: T.Tensor(shape, dtype), v: T.Tensor(shape, dtype), out: T.Tensor(shape, dtype)
    ):
        with T.Kernel(tiles, heads, batch, threads=threads) as (tile, head, sample):
            queries = T.alloc_shared((block_q, width), dtype)
            keys = T.alloc_shared((block_kv, width), dtype)
            values = T.alloc_shared((block_kv, width), dtype)
            scores = T.alloc_fragment((block_q, block_kv), "float32")
            weights = T.alloc_fragment((block_q, block_kv), dtype)
            result = T.alloc_fragment((block_q, width), "float32")
            peak = T.alloc_fragment((block_q,), "float32")
            new_peak = T.alloc_fragment((block_q,), "float32")
            decay = T.alloc_fragment((block_q,), "float32")
            mass = T.alloc_fragment((block_q,), "float32")
            new_mass = T.alloc_fragment((block_q,), "float32")

            first = (tiles - 1 - tile if last_first else tile) * block_q
            T.copy(q[sample, head, first : first + block_q, :], queries)
            T.clear(result)
            T.clear(mass)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv(first + block_q if causal else length, block_kv), num_stages=stages):
                T.copy(k[sample, head, step * block_kv : (step + 1) * block_kv, :], keys)
                if causal:
                    for i, j in T.Parallel(block_q, block_kv):
                        scores[i, j] = T.if_then_else(step * block_kv + j <= first + i, 0, -T.infinity("float32"))
                else:
                    T.clear(scores)
                T.gemm(queries, keys, scores, transpose_B=True, policy=by_rows)
                T.reduce_max(scores, new_peak, dim=1)
                for i in T.Parallel(block_q):
                    new_peak[i] = T.max(new_peak[i], peak[i])
                    decay[i] = T.exp2((peak[i] - new_peak[i]) * scale)
                    peak[i] = new_peak[i]
                for i, j in T.Parallel(block_q, block_kv):
                    scores[i, j] = T.exp2((scores[i, j] - peak[i]) * scale)
                T.reduce_sum(scores, new_mass, dim=1)
                for i in T.Parallel(block_q):
                    mass[i] = mass[i] * decay[i] + new_mass[i]
                T.copy(scores, weights)
                for i, j in T.Parallel(block_q, width):
                    result[i, j] *= decay[i]
                T.copy(v[sample, head, step * block_kv : (step + 1) * block_kv, :], values)
                T.gemm(weights, values, result, policy=by_rows)
            for i, j in T.Parallel(block_q, width):
                result[i, j] /= mass[i]
            if staged:
                staging = T.alloc_shared((block_q, width), dtype)
                T.copy(result, staging)
                T.copy(staging, out[sample, head, first : first + block_q, :])
            else:
                T.copy(result, out[sample, head, first : first + block_q, :])

    return main


def fits(q, device, block_q, block_kv, stages, threads):
    length, width = q.shape[2:]
    shared_bytes = (block_q + 2 * block_kv * stages) * width * q.itemsize
    divides = length % block_q == length % block_kv == 0
    return divides and shared_bytes < device.shared_bytes_per_block and threads <= 2 * block_q


@autotune.op(
    autotune.Template(online, space=SPACE, valid=fits, device="cuda", pass_configs={"tl.enable_fast_math": True})
)
def plain_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False) -> torch.Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
