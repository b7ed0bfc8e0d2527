"""Kernels in each of TileLang's styles. On a CPU they sleep for `laps`, so which config is fastest is certain."""

import tilelang
import tilelang.language as T


def jit(device, **options):
    return tilelang.jit(target="c" if device == "cpu" else "cuda", **options)


def napping(device):
    @T.macro
    def nap(laps):
        if laps > 0 and device == "cpu":
            T.call_extern("int32", "usleep", 400 * laps)

    return nap


def doubler(device):
    """A plain factory, as `AutoTuner` takes."""
    nap = napping(device)

    def double(n=10, laps=0, fault=""):
        stop = n - 2 if fault == "short" else n

        @T.prim_func
        def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
            with T.Kernel(1, threads=1):
                nap(laps)
                if fault == "hang":
                    T.call_extern("int32", "pause")
                for i in T.serial(stop):
                    y[i] = x[i] * (3 if fault == "wrong" else 2)

        return main

    return double


def accumulator(device):
    """Eager, with a run-time scalar and an argument that it updates."""
    nap = napping(device)

    @jit(device)
    def accumulate(total, x, index, factor: T.float32, laps, sign=1):
        n = T.const("n")
        total: T.Tensor((n,), "float32")
        x: T.Tensor((n,), "float32")
        index: T.Tensor((n,), "int32")
        before = T.empty((n,), "float32")
        with T.Kernel(1, threads=1):
            nap(laps)
            for i in T.serial(n):
                before[i] = total[i]
                total[i] += x[index[i]] * factor * sign
        return before

    return accumulate


def tiler(device):
    """Of any length, but it covers only whole blocks."""
    nap = napping(device)

    @jit(device, out_idx=-1)
    def negate(block=1, laps=0):
        n = T.dynamic("n")

        @T.prim_func
        def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
            with T.Kernel(1, threads=1):
                nap(laps)
                for i in T.serial(n // block * block):
                    y[i] = -x[i]

        return main

    return negate


def splitter(device):
    """Its caller passes the output, and a workspace whose size is a knob."""
    nap = napping(device)

    @jit(device)
    def total(parts=1, laps=0, skipped=0):
        @T.prim_func
        def main(x: T.Tensor((12,), "float32"), sums: T.Tensor((parts,), "float32"), out: T.Tensor((1,), "float32")):
            with T.Kernel(1, threads=1):
                nap(laps)
                running = T.alloc_local((1,), "float32")
                running[0] = 0
                for part in T.serial(parts - skipped):
                    sums[part] = 0
                    for i in T.serial(12 // parts):
                        sums[part] += x[part * (12 // parts) + i]
                    running[0] += sums[part]
                out[0] = running[0]

        return main

    return total


def tallier():
    """Beside its result it writes a sum, updates a total, and uses a workspace in which `laps` leaves its mark."""
    nap = napping("cpu")

    @jit("cpu", out_idx=[-2, -1])
    def tally(laps=0, fault=""):
        @T.prim_func
        def main(
            x: T.Tensor((4,), "float32"),
            spare: T.Tensor((4,), "float32"),
            total: T.Tensor((4,), "float32"),
            squares: T.Tensor((4,), "float32"),
            y: T.Tensor((4,), "float32"),
            sums: T.Tensor((4,), "float32"),
        ):
            with T.Kernel(1, threads=1):
                nap(laps)
                for i in T.serial(4):
                    spare[i] = x[i] + 8 * (laps == 1)
                    y[i] = spare[i] - 8 * (laps == 1)
                    total[i] += x[i] * (fault != "total")
                    squares[i] = x[i] * x[i] * (fault != "squares")
                    sums[i] = x[i]
                    sums[i] += x[i] * (fault != "sums")

        return main

    return tally


def differencer(device):
    """Its tensors come as pointers, and one size occurs only inside another."""

    @jit(device)
    def differences(unroll=1):
        rows = T.dynamic("rows")

        @T.prim_func
        def main(source: T.ptr, target: T.ptr, n: T.int32):
            x = T.make_tensor(source, (2 * rows + 1,), "float32")
            y = T.make_tensor(target, (n,), "float32")
            with T.Kernel(1, threads=1):
                for i in T.serial(n):
                    y[i] = x[i + 1] - x[i] + rows

        return main

    return differences


def peaker(device):
    """The greatest of each pair, after `rounds` of a map that is tame from 0 to 1, and chaotic below."""
    nap = napping(device)

    @jit(device, out_idx=-1)
    def peaks(rounds=0, laps=0, floor=-1e30, last_bit=False, below=1e30):
        @T.prim_func
        def main(x: T.Tensor((32, 2), "float32"), y: T.Tensor((32,), "float32")):
            with T.Kernel(1, threads=1):
                nap(laps)
                for i in T.serial(32):
                    y[i] = T.max(T.max(x[i, 0], floor), x[i, 1]) * (1 + 1e-6 * last_bit)
                    for _ in T.serial(rounds):
                        if y[i] < 0 and x[i, 0] < below:
                            y[i] = 3.9 * T.max(y[i], -0.99) * (1 + T.max(y[i], -0.99))

        return main

    return peaks
