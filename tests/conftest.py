import gc
import os
import shutil
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from kept_rewrites import keep_rewrites
from kept_workers import WarmBackgroundPool, WarmPool, kept_pool

import autotune
from autotune.core import errors
from autotune.definition.modes import MODES
from autotune.runtime import dispatch, native, variants
from autotune.runtime.evidence import Evidence
from autotune.store.files import Lock
from autotune.workers import background
from autotune.workers.prover import prover

os.environ["AUTOTUNE_SHIPPED_WINNERS"] = "0"  # or an H100 would find most of the tests' workloads tuned already
os.environ.setdefault("AUTOTUNE_NATIVE_DIR", str(Path(__file__).parents[1] / "build" / "native"))  # for all caches

HUGE_TESTS_PER_CARD = 2
STARTUP = Path(__file__).parent / "support" / "startup"


def pytest_configure():
    """Speeds up this process and those that it starts, pytest-xdist's workers among them."""
    # A shell starts a background job with SIGINT ignored, which every process that a test interrupts would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    keep_rewrites()
    background.LowPriorityPool = WarmBackgroundPool
    prover._pool = WarmPool(builds=False, outlives_thread=True)
    if str(STARTUP) not in sys.path:
        sys.path.insert(0, str(STARTUP))  # autotune's workers are given this process's path
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, the other tests leave its workers no time
    # Lowering starts a solver many times over. If glibc gives its memory back each time, page faults double the cost.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 << 20))
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(256 << 20))


def pytest_collection_modifyitems(items):
    missing = {
        "gpu": not torch.cuda.is_available() and "needs a CUDA device",
        "nvcc": not shutil.which("nvcc") and "needs nvcc",
    }
    for item in items:
        for marker, reason in missing.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def native_path():
    """It serves in all tests, as it does for users, unless AUTOTUNE_ALLOW_NATIVE is 0."""
    native.wait()


@pytest.fixture(params=["native", "python"])
def call_path(request, kernels_only):
    with autotune.configure(allow_native=request.param == "native"):
        native.wait()
        yield request.param


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """Holds no winners, only binaries, so that tests of untuned calls share their builds."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared-cache"


@pytest.fixture(scope="session", autouse=True)
def shared_workers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autotune.commands.tune.WorkerPool", kept_pool)
        patch.setattr("autotune.commands.tune.script_workers", kept_pool)
        if not torch.cuda.is_available():  # or a test that holds the CPU's lock on purpose would stall all the others
            patch.setenv("AUTOTUNE_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture(autouse=True)
def kernels_only(shared_cache):
    """PyTorch never stands in for a kernel unless a test asks for that."""
    errors._warned.clear()
    variants.has_compiled_nowait.clear()
    for dispatcher in dispatch._dispatchers:  # so that no test depends on how many builds others have made
        dispatcher.build_limits.clear()
        dispatcher.evidence.clear()
    torch.manual_seed(0)
    modes = {mode: mode.read() for mode in MODES.values()}
    with autotune.configure(cache_dir=shared_cache, on_miss="default", allow_torch=False):
        yield
    for mode, was_on in modes.items():  # checking a workload sets its modes
        if mode.read() != was_on:
            mode.write(was_on)


@pytest.fixture(autouse=True)
def shared_memory(request, shared_cache):
    """Parallel workers take turns at `huge` tests, and give the card's memory back after each test."""
    on_card, is_huge = map(request.node.get_closest_marker, ("gpu", "huge"))
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    queue = worker % HUGE_TESTS_PER_CARD if on_card else "cpu"
    with Lock(shared_cache.with_name(f"huge-{queue}.lock")) if is_huge else nullcontext():
        yield
        if on_card:
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def no_room_for_proofs(request, monkeypatch):
    """A check takes several times a workload's memory. The `huge` tests compare their results themselves."""
    if request.node.get_closest_marker("huge"):
        monkeypatch.setattr(Evidence, "prove", lambda *arguments: None)


@pytest.fixture
def cache(tmp_path):
    with autotune.configure(cache_dir=tmp_path / "cache", on_miss="nearest"):
        yield tmp_path / "cache"
