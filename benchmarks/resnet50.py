"""Records and tunes examples/resnet50, then times a training step beside eager PyTorch and torch.compile. Needs a GPU.

It also compares the patched model's gradients and its loss curve with the unpatched model's.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import autotune

EXAMPLE = Path(__file__).absolute().parents[1] / "examples" / "resnet50"
sys.path.append(str(EXAMPLE))
import train  # noqa: E402

BATCH, ROUNDS, TIMED_STEPS, PROFILED_STEPS, LOSS_STEPS = 128, 5, 5, 3, 50


def record_and_tune(flags: list[str], cache_dir: Path) -> dict:
    manifest, command = cache_dir / "model.yaml", [sys.executable, "-m", "autotune"]
    cache_dir.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    script = [sys.executable, EXAMPLE / "train.py", "--steps", "1", *flags]
    subprocess.run([*command, "record", "-o", manifest, "--", *script], check=True, stdout=sys.stderr)
    recorded = time.monotonic()
    tuned = json.loads(subprocess.check_output([*command, "tune", manifest, "--cache-dir", cache_dir, "--json"]))
    return {
        "record_s": round(recorded - start, 1),
        "tune_s": round(time.monotonic() - recorded, 1),
        "workloads": len(tuned["workloads"]),
        "trials": sum(each["trials_run"] for each in tuned["workloads"]),
    }


def stepper(model, batch):
    return partial(train.step, model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), *batch)


def seconds(step, count: int) -> tuple[float, float]:
    """Per step, from an idle card: until the host has queued the work, and until the card has done it."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    queued = time.perf_counter()
    torch.cuda.synchronize()
    return (queued - start) / count, (time.perf_counter() - start) / count


def kernel_times(step) -> dict:
    """The sum of all that runs on the card."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        seconds(step, PROFILED_STEPS)
    on_card = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]

    def kernel_ms(pattern: str) -> float:
        total_us = sum(event.time_range.elapsed_us() for event in on_card if re.search(pattern, event.name))
        return round(total_us / PROFILED_STEPS / 1e3, 2)

    return {"kernel_ms": kernel_ms(""), "of_which_batch_norm": kernel_ms("batch_?norm|bn_")}


def step_times(steps: dict) -> dict:
    """Medians over rounds in which the models take turns. The profiler comes last, since it can slow later launches."""
    for step in steps.values():
        seconds(step, 4)
    samples = {name: {"wall_ms": [], "host_ms": []} for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            samples[name]["wall_ms"].append(seconds(step, TIMED_STEPS)[1])
            samples[name]["host_ms"].append(seconds(step, 1)[0])  # more steps would fill the launch queue
    return {
        name: {kind: round(1e3 * statistics.median(each), 2) for kind, each in samples[name].items()}
        | kernel_times(step)
        for name, step in steps.items()
    }


def allowing_torch(step):
    """As by default: cuDNN and cuBLAS serve the workloads on which they measured faster."""
    with autotune.configure(allow_torch=True):
        return step()


def gradients(model, images, labels) -> torch.Tensor:
    with torch.autocast("cuda", torch.bfloat16):  # which leaves float64 alone
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    return torch.cat([each.flatten().double() for each in torch.autograd.grad(loss, list(model.parameters()))])


def accuracy(makers, batch) -> dict:
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):  # one step does not repay a search
        exact = gradients(makers["eager"]().double(), batch[0].double(), batch[1])
    results = {}
    for name in ("eager", "patched"):
        distance = (gradients(makers[name](), *batch) - exact).norm() / exact.norm()
        step = stepper(makers[name](), batch)
        losses = [round(float(step()), 3) for _ in range(LOSS_STEPS)]
        results[name] = {"gradient_distance": round(float(distance), 4), "every_fifth_loss": losses[4::5]}
    return results


def main(channels_last: bool, fuse: bool, all_layers: bool, compiled: bool, shipped: bool, cache_dir: Path) -> None:
    flags = ["--channels-last"] * channels_last + ["--no-fuse"] * (not fuse) + ["--all-layers"] * all_layers
    tuning = {} if shipped else record_and_tune(flags, cache_dir)
    print(json.dumps({"channels_last": channels_last, "fuse": fuse, "all_layers": all_layers, **tuning}), flush=True)
    autotune.configure(cache_dir, on_miss="error", allow_torch=False)
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def patched(only=torch.nn.Module if all_layers else torch.nn.BatchNorm2d):
        return autotune.patch(train.make_model(layout), fuse=fuse, only=only, verbose=False)

    makers, batch = {"eager": partial(train.make_model, layout), "patched": patched}, train.make_batch(BATCH, layout)
    steps = {name: stepper(make(), batch) for name, make in makers.items()}
    if all_layers:
        steps["patched, with allow_torch"] = partial(allowing_torch, stepper(patched(), batch))
        steps["batch norms only"] = stepper(patched(torch.nn.BatchNorm2d), batch)
    if compiled:
        steps["compile"] = stepper(torch.compile(train.make_model(layout), dynamic=False, fullgraph=True), batch)
    print(json.dumps(step_times(steps)), flush=True)
    before = autotune.stats()  # which may hold the calls of the model that allows PyTorch
    results = accuracy(makers, batch)
    served = {source: count - before[source] for source, count in autotune.stats().items()}
    print(json.dumps({**results, "served_by": served}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--no-fuse", action="store_true")
    parser.add_argument("--all-layers", action="store_true", help="by default, only the batch norms are patched")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes a minute")
    parser.add_argument("--shipped", action="store_true", help="tune nothing, and run the shipped winners")
    parser.add_argument("--cache-dir", type=Path, help="by default an empty one")
    arguments = parser.parse_args()
    os.environ["AUTOTUNE_SHIPPED_WINNERS"] = str(int(arguments.shipped))  # they hold these shapes
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.cache_dir or Path(temporary)).absolute()
        fuse, compiled = not arguments.no_fuse, not arguments.no_compile
        main(arguments.channels_last, fuse, arguments.all_layers, compiled, arguments.shipped, folder)
