"""Does `autotune.patch` make whole models faster? Measures each target, and prints it beside its figure.

    python benchmarks/whole_models                  everything
    python benchmarks/whole_models --quick          host times and resnet18 in eager, within a minute
    python benchmarks/whole_models --parts eager graphs --stages untuned --models regnety_008 transformers:gpt2

Each measurement has a process of its own. They compile, build and tune side by side, and are then timed one at a time.
A result is in the output file as soon as it is known, and a later run adds to that file. docs/performance.md has more.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from plan import MODELS, PARTS, STAGES, Setup, jobs_of
from results import Results, fill_page, headline
from scheduling import Scheduler
from targets import report

QUICK = {"parts": ["host", "eager"], "stages": ["untuned"], "models": ["resnet18"], "time_limit": 57.0, "seconds": 2.0}


def parse() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        "whole_models", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument_group("what to measure").add_argument
    add("--quick", action="store_true", help="other flags override its choices")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="by default all")
    add("--stages", nargs="+", choices=STAGES, default=list(STAGES), help="by default both")
    add("--models", nargs="+", default=list(MODELS), metavar="NAME[@BATCH]", help="timm's, or transformers:TYPE")
    add("--liger", action="store_true", help="also time the Llama in eager with Liger-Kernel, which must be installed")
    add("--device", choices=["cuda", "cpu"], default="cuda" if os.path.exists("/dev/nvidiactl") else "cpu")
    add = parser.add_argument_group("variations, which the targets do not cover").add_argument
    add("--nchw", action="store_true", help="in place of channels-last")
    add("--no-fuse", action="store_true")
    add("--only", metavar="LAYER", help="patch only this class of torch.nn, such as BatchNorm2d")
    add("--cpu-dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="of autocast on a CPU")
    add("--tiny", action="store_true", help="tiny sizes, to try the program itself")
    add = parser.add_argument_group("time and files").add_argument
    add("--seconds", type=float, default=3.0, help="for timing each pair; by default 3")
    add("--tune-seconds", type=float, default=240.0, help="for the part `tune`; by default 240")
    add("--time-limit", type=float, help="seconds for the whole run; what is ready by then is timed")
    add("--jobs", type=int, default=2 * len(os.sched_getaffinity(0)), help="processes; by default two for each core")
    add("--kernel-times", action="store_true", help="also profile each model's kernels on the card")
    add("--cache-dir", type=Path, help="keeps what is compiled, built and tuned for later runs; by default empty")
    add("--output", "-o", type=Path, default=Path("build/whole_models.json"), help="by default %(default)s")
    add("--report", action="store_true", help="measure nothing, and print what the output file holds")
    add("--page", type=Path, help="also write the table into this page, between its marks")
    if parser.parse_known_args()[0].quick:
        parser.set_defaults(**QUICK)
    return parser, parser.parse_args()


def measure(flags: argparse.Namespace, cache_dir: Path, results: Results, started: float) -> None:
    setup = Setup(cache_dir.absolute(), **{name: getattr(flags, name) for name in Setup._fields[1:]})
    stages = jobs_of(flags.parts, flags.stages, flags.models, flags.device, setup)
    results.begin(setup.variations, sys.argv[1:])
    deadline = started + (flags.time_limit or float("inf"))
    for jobs in stages:
        Scheduler(setup, flags.jobs, deadline, results).run(jobs)


def main() -> int:
    started = time.monotonic()
    parser, flags = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        results = Results(flags.output, must_exist=flags.report)
        if not flags.report:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                os.environ["TMPDIR"] = scratch  # jobs are killed when they are done, and clear nothing away
                os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
                measure(flags, flags.cache_dir or Path(scratch, "cache"), results, started)
        print(report(results.document), headline(results.document), sep="\n\n")
        if flags.page:
            fill_page(flags.page, results.document)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        print(f"interrupted; --report prints what {flags.output} holds", file=sys.stderr)
        return 130
    return int(results.has_failure)


if __name__ == "__main__":
    sys.exit(main())
