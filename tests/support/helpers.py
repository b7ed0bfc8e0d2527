"""What several test files need."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import yaml

import autotune
from autotune.backends.request import Request
from autotune.core.device import Device, choose
from autotune.core.workload import TensorSpec
from autotune.manifest.loading import load

ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent
A100 = Device("cuda", "A100", 108, "sm_80", 166912, 167936, 2048, 65536, 40 << 20)
H100 = Device("cuda", "H100", 132, "sm_90a", 232448, 233472, 2048, 65536, 50 << 20)


def write_manifest(folder, op, *rows, imports=(), **entry):
    path = Path(folder, "manifest.yaml")
    document = {"imports": [str(SUPPORT / name) for name in imports], op: {"workloads": list(rows), **entry}}
    path.write_text(yaml.safe_dump(document))
    return path


def tune(manifest, **options):
    return autotune.tune(manifest, **{"device": "cpu", "progress": False, **options})


def entries(manifest):
    return load(Path(manifest), choose("cpu")).entries


def command(*arguments):
    return [sys.executable, "-m", "autotune", *map(str, arguments)]


def cli(*arguments, **environment):
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, env=os.environ | environment, check=False
    )


def python(code, *arguments, **environment):
    """Run code, or a script, in a new process, and give the JSON on its last line."""
    environment = (
        os.environ | {"PYTHONPATH": os.pathsep.join([str(SUPPORT), os.environ.get("PYTHONPATH", "")])} | environment
    )
    program = [code] if isinstance(code, Path) else ["-c", textwrap.dedent(code)]
    done = subprocess.run(
        [sys.executable, *program, *map(str, arguments)], capture_output=True, text=True, env=environment, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def logged_trials(cache):
    """Every whole line of every trial log."""
    lines = [line for path in sorted(cache.glob("trials/*/*/*.jsonl")) for line in path.read_text().splitlines()]
    return [json.loads(line) for line in lines if line.endswith("}")]


def winner_files(cache):
    return sorted(cache.glob("winners/*/*/*.json"))


def served_by(call):
    """What a call returns, and the sources that it added to the statistics."""
    before = autotune.stats()
    result = call()
    return result, {
        source: count - before[source] for source, count in autotune.stats().items() if count != before[source]
    }


def workload_of(function, *arguments, **named):
    op = function.definition
    bound = op.signature.bind(*arguments, **named)
    bound.apply_defaults()
    specs = {
        name: TensorSpec.of(value, value.data_ptr())
        for name, value in bound.arguments.items()
        if hasattr(value, "data_ptr")
    }
    return op.workload(bound.arguments | specs)


def request_for(op, workload, config, device):
    return Request.of(op, workload, config, device)
