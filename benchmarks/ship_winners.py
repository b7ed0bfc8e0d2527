"""Tunes manifests/ and ResNet-50's recorded workloads on this card, and copies the winners to cache/.

Other flags go to `autotune tune`. A second run with the same --cache-dir goes on where the first one stopped.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from autotune.device import choose
from autotune.errors import AutotuneError
from autotune.maintenance.inventory import inspect

ROOT = Path(__file__).absolute().parents[1]
COMMAND = [sys.executable, "-m", "autotune"]
RESNET_FORMS = {
    "nchw": [],
    "nchw-unfused": ["--no-fuse"],
    "channels-last": ["--channels-last"],
    "channels-last-unfused": ["--channels-last", "--no-fuse"],
}


def record_resnet(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    script = [sys.executable, ROOT / "examples" / "resnet50" / "train.py", "--steps", "1", "--all-layers"]
    for name, flags in RESNET_FORMS.items():
        if not (manifest := folder / f"{name}.yaml").exists():
            partial = folder / f".{name}.yaml"  # a program that fails still leaves its recording
            subprocess.run([*COMMAND, "record", "-o", partial, "--", *script, *flags], check=True)
            partial.rename(manifest)


def publish(tuned: Path, shipped: Path) -> int:
    """Both are one device's folders of winners. Those of ops that are not built in stay behind."""
    current = [path for path in tuned.glob("*/*.json") if inspect(path).status == "current"]
    for path in current:
        (shipped / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, shipped / path.parent.name / path.name)
    return len(current)


def main(cache_dir: Path, flags: list[str]) -> int:
    name = choose("cuda").name
    record_resnet(recordings := cache_dir / "resnet50")
    tuning = subprocess.run([*COMMAND, "tune", ROOT / "manifests", recordings, "--cache-dir", cache_dir, *flags])
    print(f"copied {publish(cache_dir / 'winners' / name, ROOT / 'cache' / name)} winners to cache/{name}")
    return tuning.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cache-dir", type=Path, default=ROOT / "build" / "winners", help="by default build/winners")
    arguments, others = parser.parse_known_args()
    try:
        sys.exit(main(arguments.cache_dir, others))
    except (AutotuneError, subprocess.CalledProcessError) as error:
        parser.error(str(error))
