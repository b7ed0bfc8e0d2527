"""`cache build` and `cache verify`, on the winners of TileLang's decorator."""

import shutil
import sys

import pytest
import torch

import autotune
from autotune.commands.cache.build import build
from autotune.commands.cache.verify import verify
from autotune.commands.options import BuildOptions, CacheOptions
from autotune.manifest.origin import import_file
from autotune.workers.pool import WorkerPool

SCRIPT = """
import tilelang
import tilelang.language as T


@tilelang.autotune(configs=lambda *_: [{"step": 1}, {"step": 2}], ref_prog=REFERENCE)
@tilelang.jit
def shifted(x, shift: T.float32, step):
    n = T.const("n")
    x: T.Tensor((n,), "float32")
    y = T.empty((n,), "float32")
    with T.Kernel(1, threads=1):
        for i in T.serial(n // step):
            for j in T.serial(step):
                y[i * step + j] = x[i * step + j] + shift
    return y
"""


@pytest.fixture(scope="module")
def pool():
    with WorkerPool() as pool:
        pool.builds_in_copies = True  # a server would import TileLang again
        yield pool


@pytest.fixture
def folder(tmp_path):
    with autotune.configure(cache_dir=tmp_path / "cache", allow_native=False):
        yield tmp_path / "cache"


@pytest.mark.parametrize("reference", [None, "lambda x, shift: x + shift"])
def test_an_imported_script_has_its_winners_built_and_verified(device, reference, folder, tmp_path, pool):
    script = tmp_path / "script.py"

    def outcome(command, options, text=None):
        if text:
            script.write_text(text)
        (report,) = command(options(imports=[str(script)] * bool(text), ops=["shifted"]), pool).reports
        forget()
        return report.status, report.reason

    def forget():
        for name in [name for name, each in sys.modules.items() if vars(each).get("__file__") == str(script)]:
            del sys.modules[name]

    script.write_text(text := SCRIPT.replace("REFERENCE", str(reference)))
    with autotune.patch_tilelang():
        import_file(script).shifted(torch.randn(6, device=device), 2.0)
    forget()
    shutil.rmtree(folder / "binaries")

    lost = ("skipped", "no imported function traces to its program; name its script with --import")
    assert outcome(build, BuildOptions) == lost
    assert outcome(build, BuildOptions, text.replace("+ shift\n    return", "- shift\n    return")) == lost
    assert [outcome(build, BuildOptions, text)[0] for _ in range(2)] == ["built", "cached"]
    if reference:
        status, reason = outcome(verify, CacheOptions, text.replace("shift: x + shift", "shift: x - shift"))
        assert (status, "differs from the reference" in reason, "no longer served" in reason) == ("wrong", True, True)
    else:
        assert outcome(verify, CacheOptions, text)[0] in ("ok", "slower")
