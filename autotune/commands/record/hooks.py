"""What each process of a recorded command is to do, besides counting calls. Nothing here imports PyTorch."""

from __future__ import annotations

import os

from ..options import RecordOptions
from ..script.hooks import after_import, finding_models

MOST_STEPS = "AUTOTUNE_RECORDING_STEPS"


def environment_for(options: RecordOptions) -> dict[str, str]:
    environment = {**os.environ, MOST_STEPS: str(options.steps or "")}
    if options.patch or options.profile or options.steps:
        environment = finding_models(options.patch, environment)
    if options.profile or options.steps:
        environment = after_import("torch", f"{__package__}.steps:follow", environment)
    if options.profile:
        environment = after_import("torch", f"{__package__}.profiling:arm", environment)
        environment.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler writes among the script's output
    return environment
