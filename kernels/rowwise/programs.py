"""Which kernel a workload has. A strategy gives only the schedule."""

from ..pieces.types import PrimFunc
from . import loss, norms, softmaxes
from .row import Schedule


def program(schedule: Schedule) -> PrimFunc:
    problem = schedule.problem
    kernels = {"norm": norms, "softmax": softmaxes, "loss": loss}[problem.kind]
    return (kernels.backward if problem.is_backward else kernels.forward)(problem, schedule)
