"""An op that mutates an argument, whose `fault` knob picks a real way for a config to go wrong."""

import functools
import os
import signal
import time

import tilelang.language as T
import torch

import autotune

SIZE = 1000
# A kernel that never ended would hold the card, so this one outlasts the time-out and then stops.
_LINGER = """
__device__ inline float linger(int seconds) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do { asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); } while (now - start < seconds * 1000000000ull);
  return 0;
}
"""


def accumulate_kernel(device, fault):
    cuda = device.kind == "cuda"
    if fault == "template_raises":
        raise ValueError("this tile is not my size")
    if fault == "template_hangs":
        time.sleep(600)
    if fault == "builder_dies":
        os.kill(os.getpid(), signal.SIGSEGV)
    # Reading a pipe that nobody writes keeps the real compiler waiting.
    preludes = {"compiler_hangs": f'#include "{os.environ.get("FAULTY_PIPE")}"\n', "hangs": _LINGER if cuda else None}
    prelude = preludes.get(fault) or f"// {fault}\n"  # so no two are twins
    stray = {"writes_past_the_end": SIZE + 5, "segfaults": 2**44}.get(fault)
    spare = 2**40 if fault == "exhausts_memory" else 1

    @T.prim_func
    def main(
        x: T.Tensor((SIZE,), "float32"),
        total: T.Tensor((SIZE,), "float32"),
        out: T.Tensor((SIZE,), "float32"),
        spare_room: T.Tensor((spare,), "float32"),
    ):
        with T.Kernel(1, threads=32, prelude=prelude):
            for i in T.Parallel(SIZE):
                if fault != "skips_the_update":
                    total[i] += x[i]
                if fault == "wrong_on_negatives":
                    out[i] = T.Select(_all_negative(x), x[i], 2 * x[i])
                elif fault != "skips_an_element" or i != 777:
                    out[i] = 2 * x[i]
            for i in T.Parallel(1):
                if fault == "one_wrong_element":
                    out[500] += 0.01
                elif fault == "changes_its_input":
                    x[3] = 0
                elif fault == "reads_its_scratch":
                    out[i] += spare_room[0]
                elif fault == "does_not_compile":
                    out[i] += T.call_extern("float32", "no_such_function")
                elif stray:
                    beyond = T.Tensor((stray + 1,), "float32", out.data)
                    beyond[stray] = 1
                elif fault == "hangs":
                    out[i] += T.call_extern("float32", "linger", 6) if cuda else T.call_extern("int32", "pause")

    return main


def _all_negative(x):
    return functools.reduce(T.max, [x[i] for i in range(0, 400, 20)]) < 0


@autotune.op(
    autotune.Template(accumulate_kernel, space={"fault": ["none"]}, scratch=["spare_room"]),
    mutates=["total"],
)
def accumulate(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    total += x
    return 2 * x
