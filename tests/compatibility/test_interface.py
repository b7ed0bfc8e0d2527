"""Programs rely on every line of interface.txt, so none may change or go. A new name, argument or key gets a new line.

Run as a script, this file prints the interface as it is now.
"""

import contextlib
import inspect
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

import typer

import autotune
import autotune.testing
from autotune.cli import app
from autotune.definition import registry
from autotune.runtime.selection import Choice

HERE = Path(__file__).parent
SPEC_ATTRIBUTES = ("shape", "dtype", "strides", "align", "ndim", "numel", "itemsize", "nbytes", "channels_last")
DEVICE_KEYS = re.compile(r"(devices|geometric_means|geometric_means_by_baseline)$")


def parameters(name, function):
    """A line for each, so that adding one changes no line."""
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        position = "" if each.kind is each.KEYWORD_ONLY else f"{place}: "
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else re.sub(r" at 0x\w+", "", f"={each.default!r}")
        yield f"{name}({position}{stars}{each.name}{default})"


def python_names():
    modules = [(module, module.__all__) for module in (autotune, autotune.ops, autotune.nn)]
    for module, names in [*modules, (autotune.testing, ["workload_tests"])]:
        for name in names:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(value):
                yield name
            elif module is autotune.nn:  # their arguments are PyTorch's
                base = next(each for each in value.__mro__ if each.__module__.startswith("torch."))
                yield f"{name} is a torch {base.__name__}"
            elif inspect.isclass(value) and issubclass(value, BaseException):
                yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
            else:
                yield from parameters(name, value)
                if inspect.isclass(value) and module is autotune.ops:
                    yield from parameters(f"{name}.__call__", value.__call__)
    yield from (f"autotune.watching.{name}" for name in autotune.watching.__all__)
    yield from (
        f"autotune.op().{name}"
        for name in ("tune", "tuning", "with_config", "nowait", "definition")
        if hasattr(autotune.ops.mm, name)
    )
    spec = autotune.TensorSpec((1,), "float32")
    yield from (f"autotune.TensorSpec.{name}" for name in SPEC_ATTRIBUTES if hasattr(spec, name))
    yield from (f"autotune.explain().{each.name}" for each in fields(Choice) if each.repr)
    yield from (f"autotune.stats()[{key!r}]" for key in autotune.stats())


def manifest_names():
    for op in registry.all_ops():
        yield from (f"manifest: {name}" for name in (op.name, *op.aliases))
        yield from (f"manifest: {op.name} takes {name}" for name in op.names)


def flags(name, command):
    yield name
    for word, child in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", child)
    for each in command.params:
        takes = "" if getattr(each, "is_flag", False) or each.param_type_name == "argument" else " VALUE"
        yield from (f"{name} {flag}{takes}" for flag in (*each.opts, *each.secondary_opts))


def keys(path, value):
    """Keys that are names of devices, ops or knobs are data."""
    if isinstance(value, list):
        for item in value:
            yield from keys(f"{path}[]", item)
    elif isinstance(value, dict) and not (path.endswith(".config") or DEVICE_KEYS.search(path)):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys(f"{path}.{key}", item)


def json_keys(folder):
    (manifest := folder / "m.yaml").write_text("sigmoid: {workloads: [{input_shape: [8]}]}")
    shutil.copytree(HERE / "format_1" / "cache", folder, dirs_exist_ok=True)
    commands = {
        "tune": [manifest, "--dry-run", "--device", "cpu"],
        "bench": [manifest, "--dry-run", "--device", "cpu"],
        "check": [manifest, "--dry-run", "--device", "cpu"],
        "show": ["--op", "batch_norm"],
        "cache list": [],
        "cache prune": ["--all", "--op", "batch_norm", "--dry-run"],
        "cache export": [folder / "all.tar.gz"],
    }
    for name, words in commands.items():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            app([*name.split(), *map(str, words), "--json", "--cache-dir", str(folder)], standalone_mode=False)
        yield from keys(f"autotune {name} --json: ", json.loads(output.getvalue()))


def interface():
    with tempfile.TemporaryDirectory() as folder:
        command = typer.main.get_command(app)
        return {*python_names(), *manifest_names(), *flags("autotune", command), *json_keys(Path(folder))}


def test_the_public_interface_is_the_pinned_one():
    pinned = set((HERE / "interface.txt").read_text().splitlines())
    present = set(subprocess.check_output([sys.executable, __file__], text=True).splitlines())  # with no test's ops
    assert sorted(pinned - present) == [], "programs rely on these"
    assert sorted(present - pinned) == [], "these would become promises; pin them, or keep them private"


if __name__ == "__main__":
    os.environ["AUTOTUNE_SHIPPED_WINNERS"] = "0"  # or, after an edit in kernels/, `cache list` would trace them all
    print(*sorted(interface()), sep="\n")
