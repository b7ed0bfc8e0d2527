"""The CPU strategy, `rows`: a task takes a block of rows, and the C++ compiler vectorises each pass over a row."""

import platform

import autotune
from autotune import Workload

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from ..problem import Problem, supported

# g++ would unroll a loop of up to 16 turns before it tries to vectorise it, and then leave it scalar.
_FLAGS = ["--param=max-completely-peel-times=3", *["-mprefer-vector-width=512"] * (platform.machine() == "x86_64")]
_WORTH_THREADS = 16384  # elements


def _valid(workload: Workload, block: int) -> bool:
    problem = Problem.of(workload)
    return block >= 16 or not problem.column_sums or problem.outer <= 64


def _default(workload: Workload) -> dict[str, int | bool]:
    """A block that sums columns leaves a row of partial sums, so it should be long."""
    problem = Problem.of(workload)
    size = problem.width * problem.inner
    block = 64 if problem.column_sums and problem.outer >= 512 else 16 if problem.column_sums or size < 256 else 1
    lanes = 64 if problem.width >= 512 else 32
    return {"block": block, "lanes": lanes, "parallel": problem.outer * size >= _WORTH_THREADS}


TEMPLATES = (
    autotune.Template(
        f"{__name__}.rows:rows",
        device="cpu",
        space=space_file("rowwise"),
        covers=supported,
        valid=_valid,
        default=_default,
        scratch=["partials", "losses", "weights"],
        raises={
            "bad_target": IndexError("a target of cross_entropy is out of bounds: each must be a class or ignore_index")
        },
        pass_configs=PASS_CONFIGS["cpu"],
        compile_flags=_FLAGS,
    ),
)


def loses_untuned(workload: Workload) -> bool:
    """A row that is short or not contiguous fills no vectors. Each pass converts float16, or rounds a sum, by hand."""
    problem = Problem.of(workload)
    rounds_often = problem.op == "add_layer_norm" and problem.specs["sum"].itemsize == 2
    converts = rounds_often or any(spec.dtype == "float16" for spec in problem.read)
    return problem.inner > 1 or problem.width < 32 or converts
