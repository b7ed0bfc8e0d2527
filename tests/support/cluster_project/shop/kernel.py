import tilelang.language as T
from factors import FACTOR


def tiled(x, block, passes):
    size = x.numel

    @T.prim_func
    def main(x: T.Tensor((size,), "float32"), out: T.Tensor((size,), "float32")):
        with T.Kernel(size // block, threads=32) as tile:
            for _ in T.serial(passes):
                for i in T.Parallel(block):
                    out[tile * block + i] = x[tile * block + i] * FACTOR

    return main
