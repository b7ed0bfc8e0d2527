"""What is read from a program: which tensors it writes, and how PyTorch holds them. Nothing is built."""

import pytest
import tilelang.language as T
import torch

import autotune
from autotune.dropin.signature import Signature


@pytest.mark.quick
def test_every_way_of_writing_a_tensor_is_found():
    vector = lambda: T.Tensor((64,), "float32")  # noqa: E731

    @T.prim_func
    def main(
        read: vector(),
        tiled: vector(),
        stored: vector(),
        copied: vector(),
        added: vector(),
        summed: vector(),
        viewed: vector(),
        handed: vector(),
        idle: vector(),
        out: vector(),
    ):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((64,), "float32")
            T.copy(tiled, tile)
            T.copy(tile, copied)
            T.atomic_add(summed, tile)
            square = T.reshape(viewed, (8, 8))
            for i in T.Parallel(64):
                stored[i] = read[i]
                T.atomic_add(added[0], read[i])
                square[i // 8, i % 8] = 1
                out[i] = 0
            T.call_extern("handle", "elsewhere", T.address_of(handed[0]))

    signature = Signature.of("main", main, -1, ())
    assert signature.written == ["stored", "copied", "added", "summed", "viewed", "handed"]
    assert (signature.unused, signature.outputs) == (["idle"], ["out"])


def test_tensors_have_pytorchs_dtypes_and_sizes():
    n = T.dynamic("n")

    @T.prim_func
    def main(a: T.Tensor((n, 8), "int4"), device: T.Tensor((n + 1,), "float8_e4m3"), count: T.int32):
        with T.Kernel(1, threads=1):
            device[0] = device[count]

    signature = Signature.of("main", main, None, ["device"])
    values = signature.named([torch.zeros(3, 4, dtype=torch.uint8), torch.zeros(4, dtype=torch.float8_e4m3fn), 2])
    shapes = signature.shapes(signature.declared, values)
    assert shapes.specs == {
        "a": autotune.TensorSpec((3, 4), "int8"),
        "device_": autotune.TensorSpec((4,), "float8_e4m3fn"),
    }
    assert (shapes.sizes, shapes.scalars) == ({"n": 3}, {"count": 2})
    with pytest.raises(ValueError, match="no value can be guessed for the scalar count"):
        signature.shapes(signature.declared, None)


def test_addresses_that_no_worker_could_follow_are_refused():
    @T.prim_func
    def tabled(out: T.Tensor((2,), "float32"), table: T.Tensor((2,), T.ptr)):
        with T.Kernel(2, threads=1) as block:
            source = T.make_tensor(table[block], (1,), "float32")
            out[block] = source[0]

    @T.prim_func
    def bare(out: T.Tensor((2,), "float32"), address: T.ptr):
        with T.Kernel(1, threads=1):
            T.call_extern("handle", "memcpy", T.address_of(out[0]), address, 8)

    for function, cause in [(tabled, "cannot check table, whose addresses"), (bare, "address, a bare pointer")]:
        with pytest.raises(autotune.UnsupportedError, match=cause):
            Signature.of("main", function, None, ())
