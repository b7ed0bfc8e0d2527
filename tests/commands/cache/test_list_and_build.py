import shutil
from dataclasses import replace

import pytest
import torch
from helpers import A100, H100, SUPPORT, request_for, served_by, workload_of

import autotune
from autotune.core import device as devices
from autotune.definition import registry
from autotune.runtime import kernels
from autotune.runtime.dispatch import forget_plans
from autotune.store.binaries import Binaries

X = torch.ones(64)


def has_binary(cache, config, device):
    op = registry.find("scaled_sine")
    return Binaries(cache.folder).find(request_for(op, workload_of(op.function, X), config, device)) is not None


def test_list_tells_each_state_apart(stocked, shipped):
    stocked.add_for(H100, shipped)
    stocked.add_for(A100, program="older")
    stocked.add_for(replace(A100, units=1), format=2)
    stocked.add_for(replace(A100, units=2), workload={})
    listing = stocked.json("list", "--op", "scaled_sine")["workloads"]
    assert {each["device"]: (each["status"], each["built"], each["shipped"]) for each in listing} == {
        devices.choose("cpu").name: ("current", True, False),
        "h100-132sm": ("current", False, True),
        "a100-108sm": ("stale", None, False),
        "a100-1sm": ("later", None, False),
        "a100-2sm": ("damaged", None, False),
    }
    assert stocked.statuses("list", "--device", "cpu") == ["current", "current"]
    table = stocked.run("list", "--device", "H100").out
    assert all(word in table for word in ("h100-132sm", "64-float32", "shipped", "laps=1"))


def test_a_users_op_is_unknown_until_it_is_imported(stocked, forget_op):
    forget_op()
    (report,) = stocked.json("build", "--op", "scaled_sine")["workloads"]
    assert (report["status"], "--import" in report["reason"]) == ("skipped", True)
    assert stocked.statuses("list", "--op", "scaled_sine") == ["unknown"]
    assert stocked.statuses("list", "--op", "scaled_sine", "--import", SUPPORT / "toy_ops.py") == ["current"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["list", "--op", "scaled_sin"], "did you mean 'scaled_sine'"),
        (["verify", "--device", "tpu"], "nothing is stored for a device 'tpu'"),
        (["list", "--import", "absent.py"], "there is no file absent.py"),
        (["build", "--arch", "hopper"], "unknown architecture 'hopper'"),
        (["build", "--arch", "sm_75"], "needs sm_80 or later"),
        (["build", "--arch", "sm_80"], "no winner is for sm_80: the selected winners are for sm_90a"),
        (["build", "--jobs", "0"], "jobs must be a whole number"),
        (["prune", "--all"], "say whose with --op or --device"),
    ],
)
def test_bad_input_exits_2_and_changes_nothing(stocked, arguments, cause):
    stocked.add_for(H100)
    before = stocked.files()
    assert cause in stocked.run(*arguments, status=2).err
    assert stocked.files() == before


def test_a_template_that_crashes_ends_no_command_and_costs_no_file(stocked):
    stocked.edit("accumulate", config={"fault": "builder_dies"}, finalists=[])
    before = stocked.files()
    assert stocked.statuses("list") == ["stale", "current"]
    assert stocked.statuses("verify", "--op", "accumulate", status=1) == ["stale"]
    stocked.run("prune", "--stale")
    assert stocked.files() == before


@pytest.mark.parametrize(("fault", "cause"), [("builder_dies", "SIGSEGV"), ("does_not_compile", "no_such_function")])
def test_build_makes_a_cache_that_needs_no_compiler_and_a_bad_kernel_fails_alone(stocked, monkeypatch, fault, cause):
    shutil.rmtree(stocked.folder / "binaries")
    stocked.edit("accumulate", config={"fault": fault}, finalists=[])
    logs = {name: content for name, content in stocked.files().items() if name.startswith("trials")}
    failed, built = stocked.json("build", "--jobs", 1, status=1)["workloads"]
    assert (failed["status"], cause in failed["reason"], built["status"]) == ("failed", True, "built")
    assert logs.items() <= stocked.files().items()

    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    assert stocked.statuses("build", "--op", "scaled_sine") == ["cached"]
    stocked.edit("accumulate", config={"fault": "harmless"}, finalists=[])
    assert "needs a C++ compiler" in stocked.run("build", status=1).out
    assert served_by(lambda: registry.find("scaled_sine").function(X))[1] == {"exact": 1}


@pytest.mark.nvcc
def test_a_shipped_winner_and_its_runner_up_are_built_for_an_absent_card(stocked, shipped):
    best, plain = {"block": 32, "laps": 1}, {"block": 8, "laps": 1}
    finalists = [
        {"config": best, "grid_barrier": True},
        {"config": plain},
    ]
    stocked.add_for(replace(H100, model="H100 of a test"), shipped, config=best, finalists=finalists)
    stocked.add_for(A100)
    libraries = set(stocked.folder.glob("binaries/*.so"))
    assert stocked.statuses("build", "--arch", "sm_90", "--jobs", 1) == ["built"]
    real_card = replace(H100, model="H100 of a test", index=3, uuid="GPU-1234")
    assert [has_binary(stocked, config, real_card) for config in (best, plain)] == [True, True]
    assert len(set(stocked.folder.glob("binaries/*.so")) - libraries) == 1
    assert stocked.statuses("build", "--arch", "sm_90a", "--arch", "9.0") == ["cached"]


def test_nothing_is_built_here_under_another_processors_key(stocked):
    other = replace(devices.choose("cpu"), model="Another processor", arch="x86_64-00000000")
    stocked.add_for(other)
    (report,) = stocked.json("build", "--device", "another-processor")["workloads"]
    assert (report["status"], "another processor" in report["reason"]) == ("skipped", True)
    assert not has_binary(stocked, report["config"], other)


def test_an_imported_cpu_binary_never_runs_on_another_instruction_set(stocked, tmp_path, monkeypatch):
    """Virtual machines mask instructions, so two processors of one name may differ."""
    stocked.run("export", tmp_path / "cache.tar.gz")
    target = stocked.copy("target", empty=True)
    assert target.json("import", tmp_path / "cache.tar.gz", "--binaries")["binaries"] == 2
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    function = registry.find("scaled_sine").function
    with autotune.configure(cache_dir=target.folder):
        assert served_by(lambda: function(X))[1] == {"exact": 1}

        masked = replace(devices._processor(), arch="x86_64-00000000")
        monkeypatch.setattr(devices, "_processor", lambda: masked)
        monkeypatch.setattr(kernels, "load", lambda *_: pytest.fail("a foreign binary was loaded"))
        forget_plans()
        with pytest.raises(autotune.UnsupportedError, match="needs a C"):
            function(X)
    assert [each["built"] for each in target.json("list")["workloads"]] == [False, False]
