"""The host's time for `ops.batch_norm`: to its first result in a new process, and per warm call beside PyTorch's.

The workload is the first row of manifest.yaml, forward and backward, which must be tuned.
"""

import json
import statistics
import time

import torch

IMPORTED = time.perf_counter()

from autotune import configure, ops  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS, CALLS = 100, 20  # few calls at a time, so that the launch queue never fills


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def per_call_us(call) -> dict[str, float]:
    samples = {"ours": [], "torch": []}
    for _ in range(ROUNDS):
        for name, function in (("ours", ops.batch_norm), ("torch", torch.nn.functional.batch_norm)):
            wait()
            start = time.perf_counter()
            for _ in range(CALLS):
                call(function)
            samples[name].append(1e6 * (time.perf_counter() - start) / CALLS)
    return {name: round(statistics.median(each), 1) for name, each in samples.items()}


def main() -> None:
    configure(on_miss="error", allow_torch=False)
    x = torch.randn(8, 64, 32, 32, dtype=torch.float16, device=DEVICE)
    mean, variance, weight, bias = (torch.ones(64, device=DEVICE) for _ in range(4))

    def forward(function):
        return function(x, mean, variance, weight, bias, True)

    forward(ops.batch_norm)
    wait()
    results = {"first_result_s": round(time.perf_counter() - IMPORTED, 2), "forward_us": per_call_us(forward)}
    leaves = [each.requires_grad_() for each in (x, weight, bias)]
    results["recording_a_gradient_us"] = per_call_us(forward)
    results["forward_and_backward_us"] = per_call_us(lambda function: torch.autograd.grad(forward(function), leaves, x))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
