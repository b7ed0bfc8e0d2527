"""The jobs that train a model: unpatched and patched, in one process."""

import json
import statistics
import subprocess
import sys
import time
from functools import partial

import torch
import zoo
from plan import COLD_MODEL
from turns import Turn, in_turns, ratio_of, served_by
from zoo import Subject, Trainer

_SAMPLE_SECONDS = 0.1
_LOSS_STEPS = 50
_WARM_STEPS = 4  # CUDA graphs are recorded in the second, and replayed from the third


def _subject(turn: Turn) -> Subject:
    return zoo.make(turn.job.name, turn.job.device, turn.setup)


def _seconds(turn: Turn, trainer: Trainer, count: int = 1) -> tuple[float, float]:
    """From an idle card: a step's wall time, and the time until the host has queued the first."""
    turn.synchronize()
    start = time.perf_counter()
    trainer.step()
    queued = time.perf_counter() - start
    for _ in range(count - 1):
        trainer.step()
    turn.synchronize()
    return (time.perf_counter() - start) / count, queued


def _until_served(turn: Turn, trainer: Trainer) -> float:
    """Trains now and then, as a backward pass may meet its kernels only once the forward's are serving.

    Gives the time of the first step that was served as the last one was.
    """
    history: list[tuple[float, dict[str, int]]] = []

    def step() -> None:
        served = served_by(trainer.step)
        history.append((time.perf_counter(), served))

    step()
    for _ in range(3):
        before = history[-1][1]
        turn.wait_for_kernels(meanwhile=step)
        step()
        if history[-1][1] == before or not turn.is_built:
            break
    return next(when for when, served in history if served == history[-1][1])


def steps(turn: Turn) -> None:
    job, plain = turn.job, _subject(turn)
    patched = plain.twin().patched(turn.setup)
    Trainer(patched).step()  # its kernels are built while the unpatched model compiles
    trainers = {"unpatched": Trainer(plain, job.part), "patched": Trainer(patched, job.part)}
    if turn.setup.liger and (job.name, job.part, job.device) == ("llama", "eager", "cuda"):
        trainers["liger"] = Trainer(plain.twin().with_liger())
        _seconds(turn, trainers["liger"], _WARM_STEPS)
    turn.free_memory()
    _seconds(turn, trainers["unpatched"], _WARM_STEPS if job.device == "cuda" else 1)
    if job.part != "eager":
        _until_served(turn, Trainer(patched))
    _until_served(turn, trainers["patched"])
    _seconds(turn, trainers["patched"], _WARM_STEPS if job.device == "cuda" else 1)
    turn.take()

    step_seconds = min(_seconds(turn, trainers["unpatched"])[0] for _ in range(1 + (job.device == "cuda")))
    count = max(round(_SAMPLE_SECONDS / step_seconds), 3 if job.device == "cuda" else 1)
    samples = in_turns(
        {name: partial(_seconds, turn, each, count) for name, each in trainers.items()}, turn.setup.seconds
    )
    wall = {name: [each[0] for each in samples[name]] for name in trainers}
    figures = {
        **ratio_of(wall["patched"], wall["unpatched"]),
        "wall_ms": {name: _ms(wall[name]) for name in trainers},
        "host_ms": {name: _ms([each[1] for each in samples[name]]) for name in trainers},
        "served_by": served_by(trainers["patched"].step),  # a replayed graph counts nothing
        "input_shape": list(next(iter(plain.batches[0].values())).shape),
    }
    if "liger" in trainers:
        figures["over_liger"] = ratio_of(wall["patched"], wall["liger"])["ratio"]
    if job.part == "graphs":
        figures["graphs_skipped"] = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    turn.tell(**figures)
    if job.device == "cuda" and job.part != "graphs":  # whose memory is a pool that both models share
        figures["peak_mb"] = {name: _peak_mb(each) for name, each in trainers.items()}
        turn.tell(**figures)
    if job.device == "cuda" and turn.setup.kernel_times:  # last, since a profiler leaves the host slower
        turn.tell(**figures, kernel_ms={name: _kernel_ms(turn, each) for name, each in trainers.items()})
    turn.free_memory()


def _ms(seconds: list[float]) -> float:
    return round(1e3 * statistics.median(seconds), 3)


def _peak_mb(trainer: Trainer) -> float:
    """As if it were alone in its process."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer.step()
    return round((torch.cuda.max_memory_allocated() - before + trainer.resident_bytes()) / 2**20, 1)


def _kernel_ms(turn: Turn, trainer: Trainer, count: int = 3) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _seconds(turn, trainer, count)
    on_card = (each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA)
    return round(sum(each.time_range.elapsed_us() for each in on_card if not each.is_user_annotation) / count / 1e3, 3)


def losses(turn: Turn) -> None:
    """Nothing is timed, so it takes no turn."""
    subject, count = _subject(turn), 3 if turn.setup.tiny else _LOSS_STEPS
    _until_served(turn, Trainer(subject.twin().patched(turn.setup)))
    makers = {
        "unpatched": subject.twin,
        "other layout": partial(subject.in_other_layout, turn.setup),
        "float32": subject.in_float32,  # another layout may give the same bits, and this shows who is nearer the truth
        "patched": lambda: subject.twin().patched(turn.setup),
    }
    curves = {}
    for name, make in makers.items():
        trainer = Trainer(make())
        torch.manual_seed(1)  # for dropout
        curves[name] = torch.stack([trainer.step().float() for _ in range(count)]).cpu()

    def distance(first: str, second: str) -> float:
        return round(float((curves[first] - curves[second]).abs().mean()), 7)

    if not all(curve.isfinite().all() for curve in curves.values()):
        raise ValueError(f"a loss is not finite: { {name: float(curve[-1]) for name, curve in curves.items()} }")
    turn.tell(
        patched=distance("patched", "unpatched"),
        layouts=distance("other layout", "unpatched"),
        from_float32={name: distance(name, "float32") for name in ("patched", "unpatched")},
        served_by=served_by(trainer.step),
        every_tenth={name: [round(each, 4) for each in curve[9::10].tolist()] for name, curve in curves.items()},
    )


def cold(turn: Turn) -> None:
    """PyTorch's own first step has been paid for, so all that the patched one takes beyond a warm step is ours."""
    subject = _subject(turn)
    unpatched, twin = Trainer(subject), subject.twin()
    _seconds(turn, unpatched, 2)
    turn.take()

    warm = min(_seconds(turn, unpatched)[0] for _ in range(2))
    start = time.perf_counter()
    patched = Trainer(twin.patched(turn.setup))  # this imports autotune too
    patching = time.perf_counter() - start
    _seconds(turn, patched)
    figures = {"delay_s": round(time.perf_counter() - start - warm, 2), "of_which_patch_s": round(patching, 2)}
    turn.tell(**figures)
    if turn.job.name == COLD_MODEL:
        turn.deadline = float("inf")  # the scheduler keeps the limit
        figures["serving_s"] = round(_until_served(turn, patched) - start, 1)
        turn.tell(**figures, wait_s=round(time.perf_counter() - start, 1), served_by=served_by(patched.step))


def tune(turn: Turn) -> None:
    import autotune

    job, manifest = turn.job, turn.setup.cache_dir / "workloads.yaml"
    with autotune.record(manifest):
        for name in job.models:
            Trainer(zoo.make(name, job.device, turn.setup).patched(turn.setup)).step()
            turn.free_memory()
    seconds, start = min(turn.setup.tune_seconds, max(turn.deadline - time.monotonic() - 10, 1)), time.monotonic()
    flags = ["--json", "--device", job.device, "--time-limit", str(seconds), *["--trials", "1"] * turn.setup.tiny]
    done = subprocess.run([sys.executable, "-m", "autotune", "tune", manifest, *flags], stdout=subprocess.PIPE)
    if done.returncode > 1:  # 1 only says that a workload failed
        raise ValueError(f"autotune tune ended with the status {done.returncode}")
    workloads = json.loads(done.stdout)["workloads"]
    statuses = [each["status"] for each in workloads]
    turn.tell(
        models=job.models,
        seconds=round(time.monotonic() - start),
        workloads={status: statuses.count(status) for status in sorted(set(statuses))},
        trials=sum(each["trials_run"] for each in workloads),
    )
