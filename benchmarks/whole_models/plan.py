"""Turns the flags into jobs. Nothing here imports PyTorch."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

PARTS = ("host", "cold", "eager", "losses", "compiled", "graphs", "cpu", "tune")
STAGES = ("untuned", "tuned")
MODES = ("eager", "compiled", "graphs")
LAYERS = ("batch norm", "linear", "convolution", "embedding")
OWN_OP = "own op"


class Size(NamedTuple):
    batch: int
    gigabytes: float  # an estimate of what a job's process takes on a card


MODELS = {
    "resnet50": Size(128, 8),
    "resnet18": Size(32, 2.5),
    "mobilenetv2_100": Size(64, 4.5),
    "convnext_tiny": Size(32, 4.5),
    "vit_base_patch16_224": Size(32, 7),
    "llama": Size(4, 14),
}
CNNS = tuple(MODELS)[:4]
COLD_MODEL = "resnet50"  # the one whose kernels are all waited for, with the machine to itself


class Setup(NamedTuple):
    cache_dir: Path
    nchw: bool
    no_fuse: bool
    only: str | None
    cpu_dtype: str
    tiny: bool
    seconds: float
    tune_seconds: float
    kernel_times: bool
    liger: bool

    @property
    def variations(self) -> dict[str, Any]:
        changed = {name: getattr(self, name) for name in ("nchw", "no_fuse", "only", "tiny") if getattr(self, name)}
        return changed | ({} if self.cpu_dtype == "float32" else {"cpu_dtype": self.cpu_dtype})


class Job(NamedTuple):
    part: str
    name: str  # of a model or a layer
    device: str
    tuned: bool = False
    gigabytes: float = 0.0
    turn_seconds: float = 0.0  # about how long it needs the machine to itself
    models: tuple[str, ...] = ()  # for `tune`

    def __str__(self) -> str:
        return " ".join(filter(None, [self.part, self.name, self.device, "tuned" * self.tuned]))


def split_name(name: str) -> tuple[str, int | None]:
    if not (found := re.fullmatch(r"([^@]+)(?:@([1-9]\d*))?", name)):
        raise ValueError(f"a model is NAME or NAME@BATCH, not {name!r}")
    return found[1], found[2] and int(found[2])


def _gigabytes(name: str, device: str) -> float:
    model, batch = split_name(name)
    usual = MODELS.get(model, Size(4 if model.startswith("transformers:") else 32, 14))
    return usual.gigabytes * max((batch or 0) / usual.batch, 1) * (device == "cuda")


def jobs_of(
    parts: Sequence[str], stages: Sequence[str], models: Sequence[str], device: str, setup: Setup
) -> list[list[Job]]:
    """For each stage. Those that take longest to get ready come first."""
    gigabytes = {name: _gigabytes(name, device) for name in models}
    modes = [mode for mode in MODES[::-1] if mode in parts and (mode, device) != ("graphs", "cpu")]
    turn = setup.seconds + 1 + 3 * setup.kernel_times

    def each(part: str, seconds: float, tuned: bool = False) -> list[Job]:
        return [Job(part, name, device, tuned, size, seconds) for name, size in gigabytes.items()]

    first, second = [], []
    if "tuned" in stages:
        if "tune" in parts:
            first.append(Job("tune", "", device, True, max(gigabytes.values()), models=tuple(models)))
        elif modes and not (setup.cache_dir / "tuned" / "winners").is_dir():
            raise ValueError("nothing has been tuned in this --cache-dir; add the part `tune`, or use --stages untuned")
        second = [job for mode in modes for job in each(mode, turn, tuned=True)]
    if "untuned" in stages:
        if "host" in parts:
            first += [Job("host", name, device, False, 1.0 * (device == "cuda"), 1.2) for name in (*LAYERS, OWN_OP)]
        first += [job for mode in modes for job in each(mode, turn)]
        first += each("losses", 0) * ("losses" in parts)
        if "cpu" in parts and (device == "cuda" or "eager" not in parts):
            first += [Job("eager", name, "cpu", turn_seconds=3 * turn) for name in models]
        if "cold" in parts:
            first += [job._replace(turn_seconds=90) if job.name == COLD_MODEL else job for job in each("cold", 8)]
    if not first and not second:
        raise ValueError(f"these parts and stages leave nothing to measure on {device}")
    is_needed = any(job.part != "cold" for job in [*first, *second])
    return [[Job("start", "", device)] * is_needed + first, second]
