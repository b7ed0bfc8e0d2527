"""Tunes manifests/, manifest.yaml and ResNet-50's recorded workloads on this card, and copies the winners to cache/.

With --sources it only traces the winners in cache/, and records that today's files give their programs.
Other flags go to `autotune tune`. A second run with the same --cache-dir goes on where the first one stopped.
"""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from autotune.backends.request import Request
from autotune.commands.cache.inventory import inspect
from autotune.core.device import choose
from autotune.core.errors import AutotuneError
from autotune.store.binaries import Binaries
from autotune.store.files import write_json
from autotune.store.programs import Programs, installed_sources
from autotune.store.validity import SOURCES
from autotune.store.winners import Winner, first_of

ROOT = Path(__file__).absolute().parents[1]
COMMAND = [sys.executable, "-m", "autotune"]
RESNET_FORMS = {
    "nchw": [],
    "nchw-unfused": ["--no-fuse"],
    "channels-last": ["--channels-last"],
    "channels-last-unfused": ["--channels-last", "--no-fuse"],
}
LEAST_SPEED = 0.8  # of PyTorch's
SHORT = ["--trials", "8", "--no-warm-start"]  # for defaults that run at the speed of memory, and for many workloads
GUESSED = ["--trials", "16"]  # for defaults and guesses that are near the best
BUDGETS = {
    "pointwise": SHORT,
    "fake_quantize": SHORT,
    "embedding": SHORT,
    "convolution": ["--trials", "24"],
    "matmul": ["--trials", "24"],
    **dict.fromkeys(["rowwise", "linear", "resnet50_convolution", "resnet50_convolution_batch_norm"], GUESSED),
    "resnet50": ["--trials", "12"],
    "resnet50-all-layers": SHORT,
}


def record(manifest: Path, flags: list[str]) -> None:
    if not manifest.exists():
        script = [sys.executable, ROOT / "examples" / "resnet50" / "train.py", "--steps", "1", *flags]
        partial = manifest.with_name(f".{manifest.name}")  # a program that fails still leaves its recording
        subprocess.run([*COMMAND, "record", "-o", partial, "--", *script], check=True)
        partial.rename(manifest)


def record_resnet(folder: Path, *flags: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda name: record(folder / f"{name}.yaml", [*RESNET_FORMS[name], *flags]), RESNET_FORMS))
    return folder


def is_worth_shipping(winner: Winner) -> bool:
    """A slow one would end a user's search, and lend its config to similar shapes."""
    return winner.torch_us is None or winner.torch_us >= LEAST_SPEED * winner.time_us


def publish(tuned: Path, shipped: Path) -> int:
    """Both are one device's folders of winners. Those of ops that are not built in stay behind."""
    stored = {path: inspect(path) for path in tuned.glob("*/*.json")}
    current = [path for path, each in stored.items() if each.status == "current" and is_worth_shipping(each.winner)]
    for path in current:
        (shipped / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, shipped / path.parent.name / first_of(path).name)
    return len(current)


class TracedPrograms(Programs):
    """Traces each request once, and believes no record of what it traces to: the records are what is being checked."""

    def assume(self, request: Request, program: str) -> None:
        """Ignores what sources.json vouches for."""

    def path(self, request: Request) -> None:
        """Nothing is read from a cache, or written to one."""


def changed_among(shipped: Path) -> list[Path]:
    """Those whose configs do not trace to the recorded programs."""
    binaries = Binaries(Path(os.devnull))
    binaries.programs = TracedPrograms(binaries.cache_dir)

    def holds(path: Path) -> bool:
        stored = inspect(path, binaries)
        if stored.status != "current":
            return False
        configs = [stored.winner.config, *filter(None, [stored.winner.runner_up])]
        traced = (binaries.programs.of(stored.kernels.request(config)).program for config in configs)
        return all(
            (stored.winner.finalist(config) or {}).get("program") == key
            for config, key in zip(configs, traced, strict=True)
        )

    return [path for path in sorted(shipped.glob("*/*/*.json")) if not holds(path)]


def record_sources(shipped: Path) -> int:
    print("tracing every shipped winner, which takes a minute or two", file=sys.stderr)
    os.environ["TILELANG_ENABLE_IR_SPAN"] = "0"  # noting line numbers is slow, and keys leave them out
    if changed := changed_among(shipped):
        print(*changed, f"{len(changed)} winners are stale; tune them again with `make winners`", sep="\n")
        return 1
    write_json(shipped / SOURCES, {"sources": installed_sources()})
    return 0


def main(cache_dir: Path, flags: list[str]) -> int:
    name = choose("cuda").name
    # The second holds the batch norms too, which by then have had their larger budget.
    recordings = record_resnet(cache_dir / "resnet50"), record_resnet(cache_dir / "resnet50-all-layers", "--all-layers")
    statuses = [
        subprocess.run(
            [*COMMAND, "tune", path, "--cache-dir", cache_dir, *BUDGETS.get(path.stem, []), *flags]
        ).returncode
        for path in [*sorted(ROOT.glob("manifests/*.yaml")), ROOT / "manifest.yaml", *recordings]
    ]
    print(f"copied {publish(cache_dir / 'winners' / name, ROOT / 'cache' / name)} winners to cache/{name}")
    return max(*statuses, record_sources(ROOT / "cache"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cache-dir", type=Path, default=ROOT / "build" / "winners", help="by default build/winners")
    parser.add_argument("--sources", action="store_true", help="tune nothing, and renew cache/sources.json")
    arguments, others = parser.parse_known_args()
    try:
        sys.exit(record_sources(ROOT / "cache") if arguments.sources else main(arguments.cache_dir, others))
    except (AutotuneError, subprocess.CalledProcessError) as error:
        parser.error(str(error))
