import ast
import os
import runpy
import subprocess
import sys

import pytest
import torch
from helpers import H100, ROOT, entries, logged_trials, python, request_for, tune

EXISTING = ROOT / "examples" / "existing"


def test_a_users_own_op_is_tuned_and_then_served(device, cache):
    (result,) = tune(ROOT / "examples" / "swiglu.yaml", device=device)
    assert (result.status, result.failures) == ("tuned", {})
    environment = {"AUTOTUNE_CACHE_DIR": str(cache), "AUTOTUNE_ALLOW_TORCH": "0", "AUTOTUNE_ON_MISS": "error"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    script = [sys.executable, ROOT / "examples" / "swiglu.py"]
    done = subprocess.run(script, capture_output=True, text=True, env=os.environ | environment, check=False)
    assert f"source='exact', config={result.config}" in done.stdout, done.stderr
    assert "torch.Size([512, 1024])" in done.stdout


def test_existing_kernels_tune_unedited(device, cache):
    results = {result.op: result for result in tune(EXISTING / "manifest.yaml", device=device)}
    assert [trial for trial in logged_trials(cache) if trial["status"] != "ok"] == []
    trials = {"matmul": 8, "skinny_matmul": 6} if device == "cuda" else {}
    assert {op: each.trials_run for op, each in results.items() if each.status == "tuned"} == trials | {
        "gather": 3,
        "transpose": 3,
    }
    if device == "cuda":  # a TMA kernel, in a process that has no compiler
        code = """
            import json, sys, torch, autotune
            sys.path.append(sys.argv[1])
            from glue import matmul, skinny_matmul
            for op, (m, k) in ((matmul, (1024, 2048)), (skinny_matmul, (128, 8192))):
                a, b = torch.randn(m, k, device="cuda").half(), torch.randn(k, m, device="cuda").half()
                for _ in range(2):
                    torch.testing.assert_close(op(a, b).float(), a.float() @ b.float(), rtol=1e-2, atol=1e-1)
            print(json.dumps(autotune.stats()))
        """
        stats = python(code, EXISTING, AUTOTUNE_CACHE_DIR=str(cache), AUTOTUNE_ALLOW_TORCH="0", PATH="", CXX="")
        assert stats == {"exact": 4, "nearest": 0, "default": 0, "torch": 0}


def test_the_gather_treats_indices_as_pytorch_does(monkeypatch):
    monkeypatch.syspath_prepend(EXISTING)
    gather, table = runpy.run_path(str(EXISTING / "glue.py"))["gather"], torch.randn(5, 4)
    assert torch.equal(gather(table, torch.tensor([4, -2, 0])), table[[4, -2, 0]])
    with pytest.raises(IndexError):
        gather(table, torch.tensor([5, 0, 0]))


def test_each_kernel_needs_at_most_15_lines_of_glue():
    functions = [
        node for node in ast.parse((EXISTING / "glue.py").read_text()).body if isinstance(node, ast.FunctionDef)
    ]

    def size(node):
        return node.end_lineno - min(each.lineno for each in (node, *node.decorator_list)) + 1

    def are_linked(op, helper):
        return not helper.decorator_list and (helper.name in ast.unparse(op) or op.name in ast.unparse(helper))

    ops = [each for each in functions if each.decorator_list]
    sizes = [size(op) + sum(size(each) for each in functions if are_linked(op, each)) for op in ops]
    assert len(sizes) == 4
    assert max(sizes) <= 15


@pytest.mark.nvcc
def test_the_gemm_examples_build_for_hopper():
    from autotune.backends.building import Built, build

    gemms = [entry for entry in entries(EXISTING / "manifest.yaml") if "matmul" in entry.op.name]
    requests = [
        request_for(each.op, each.workload, each.op.default_config(each.workload, H100), H100) for each in gemms
    ]
    results = list(build([request.program for request in requests]))
    assert [type(result) for result in results] == [Built, Built]  # their pass_configs differ, so they share no library
    descriptors = {program.op: descriptor for each in results for program, descriptor in each.descriptors.items()}
    assert descriptors["matmul"]["needs_tilelang"]  # it uses TMA
    assert [param["slot"] for param in descriptors["matmul"]["params"]] == ["a", "b", "out"]
