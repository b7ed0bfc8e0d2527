"""A program's key moves with all that changes the program, and with nothing else."""

import enum
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest
import tilelang
import tilelang.language as T
import torch
import tvm_ffi
from helpers import H100, python
from small_kernels import doubling, mapped, request_of
from torch.testing import assert_close

import autotune
from autotune.backends import callbacks
from autotune.backends.building import Built, Failed, build
from autotune.core.errors import MachineError
from autotune.runtime import kernels
from autotune.store import programs
from autotune.store.binaries import Binaries

X = torch.arange(8.0)


def key(kernel, **options):
    return request_of(doubling(kernel, **options)).program.key


def scaled(factor):
    return lambda x: mapped(x, lambda value: value * factor)


@pytest.mark.quick
def test_whatever_changes_the_program_changes_its_key():
    keys = [
        *(key(scaled(factor)) for factor in (2.0, 3.0, 2.0000002, 0.5, -2.0)),
        key(lambda x: mapped(x, lambda value: value + 2.0)),
        key(lambda x: mapped(x, lambda value: value * 2.0, block=2)),
        key(lambda x: mapped(x, lambda value: value * 2.0, prelude="#define A 1\n")),
        key(lambda x: mapped(x, lambda value: value * 2.0, prelude="#define A 2\n")),
        key(scaled(2.0), compile_flags=["-DA=1"]),
        key(scaled(2.0), pass_configs={"tl.disable_safe_memory_legalize": True}),
        key(scaled(2.0), zeroed=["out"]),
        key(scaled(2.0), arguments=["out", "x"]),
    ]
    assert len(set(keys)) == len(keys)


def test_variables_that_look_alike_are_told_apart():
    def transposing(swapped):
        @T.prim_func
        def main(x: T.Tensor((2, 2, 2), "float32"), out: T.Tensor((2, 2, 2), "float32")):
            with T.Kernel(2, 2, 2) as (i, j, k):
                out[i, j, k] = x[j, i, k] if swapped else x[i, j, k]

        return main

    assert key(lambda: transposing(True)) != key(lambda: transposing(False))


def test_names_comments_annotations_and_places_do_not_change_it():
    def plain():
        @T.prim_func
        def main(x: T.Tensor((8,), "float32"), out: T.Tensor((8,), "float32"), spare: T.Tensor((1,), "float32")):
            with T.Kernel(8) as i:
                out[i] = x[i] * 2

        return main

    def dressed() -> object:
        """Doubles."""
        size: int = 8

        @T.prim_func
        def other(θ: T.Tensor((size,), "float32"), new: T.Tensor((8,), "float32"), room: T.Tensor((1,), "float32")):
            with T.Kernel(size) as place:  # one each
                new[place] = θ[place] * 2

        return other

    assert key(plain, scratch=["spare"]) == key(dressed, scratch=["room"], compile_flags=["-I", "/elsewhere"])
    assert_close(doubling(dressed, scratch=["room"])(X), 2 * X)


def test_ops_of_one_name_and_factory_keep_their_own_kernels_and_proofs():
    def make(factor):
        return autotune.op(autotune.Template(scaled(factor)), name="scaled")(lambda x: x * factor)

    assert_close([make(factor)(X) for factor in (2.0, 3.0)], [2 * X, 3 * X])


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


def test_a_template_gets_its_knobs_as_they_were_declared():
    declared = {"wide": [torch.float64], "sign": [Sign.PLUS], "pair": [(1, 2)], "how": [T.sin], "kind": [T.float16]}
    seen = []

    def kernel(x, **knobs):
        seen.append({name: [knobs[name]] for name in declared})
        return scaled(2.0)(x)

    op = doubling(kernel, space=declared, valid=lambda wide: wide is torch.float64)
    config = autotune.explain(op, X).config
    assert config == {"wide": "float64", "sign": "PLUS", "pair": [1, 2], "how": "sin", "kind": "float16"}
    assert seen[0] == declared


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"space": {"x": [1]}}, "the knob x would hide"),
        ({"space": [{"device": 1}]}, "the knob device would hide"),
        ({"params": lambda: {"factro": 2.0}}, "no param 'factro'; did you mean 'factor'"),
        ({"space": {"factor": [2.0]}, "params": lambda: {"factor": 3.0}}, "both a knob and a key of params"),
        ({"space": {"factor": [object()]}}, "a knob cannot be"),
    ],
)
def test_a_name_that_would_be_misread_is_refused(options, named):
    with pytest.raises(autotune.DefinitionError, match=named):
        doubling(lambda x, factor=2.0: scaled(factor)(x), **options)(X)


def test_a_result_that_is_named_like_an_input_is_not_that_input():
    @tilelang.jit(out_idx=[0])
    def kernel():
        @T.prim_func
        def main(X: T.Tensor((8,), "float32"), source: T.Tensor((8,), "float32")):
            with T.Kernel(8) as i:
                X[i] = source[i] * 2

        return main

    x = X.clone()
    assert_close([doubling(kernel)(x), x], [2 * X, X])


def test_a_kernels_target_is_honoured():
    def kernel(x):
        return scaled(2.0)(x)

    op = doubling(tilelang.jit(target="cuda")(kernel))
    with pytest.raises(autotune.UnsupportedError, match="no cpu template"):
        op(X)
    for_ampere = doubling(lambda: tilelang.jit(target={"kind": "cuda", "arch": "sm_80"})(kernel))
    with pytest.raises(autotune.DefinitionError, match="target of <lambda> is sm_80"):
        request_of(for_ampere, device=H100).program  # noqa: B018


def including(*folders):
    def kernel(x):
        return mapped(x, lambda value: T.call_extern("float32", "scale", value), prelude='#include "outer.h"\n')

    return request_of(doubling(kernel, compile_flags=[f"-I'{folder}'" for folder in folders]))


def write_headers(folder, factor):
    folder.mkdir(exist_ok=True)
    (folder / "outer.h").write_text('#include "inner.h"\nextern "C" inline float scale(float x) { return F * x; }\n')
    (folder / "inner.h").write_text(f"#define F {factor}\n")


def test_a_binary_follows_its_headers_and_outlives_them(tmp_path, cache):
    first, second, moved = (tmp_path / name for name in ("first one", "second", "moved"))
    write_headers(first, 2), second.mkdir()
    built = kernels.obtain(including(second, first), Binaries(cache)).binary
    assert sorted(built.descriptor["headers"]) == ["inner.h", "outer.h"]
    shutil.copytree(first, moved)
    assert Binaries(cache).find(including(moved)) == built
    write_headers(second, 3)  # they hide the first
    assert Binaries(cache).find(including(second, first)) is None
    other = kernels.obtain(including(second), Binaries(cache)).binary
    assert [Binaries(cache).find(including(each)) for each in (first, second)] == [built, other]
    assert Binaries(cache).find(including(tmp_path / "absent")) == other


def test_a_header_beside_the_searched_folder_and_one_that_hides_the_systems_count_too(tmp_path, cache):
    first, copy = tmp_path / "first", tmp_path / "copy"
    first.mkdir(), write_headers(first / "include", 2)
    (first / "include" / "inner.h").write_text('#include "../factor.h"\n')
    (first / "factor.h").write_text("#define F 2\n")
    built = kernels.obtain(including(first / "include"), Binaries(cache)).binary
    shutil.copytree(first, copy)
    assert Binaries(cache).find(including(copy / "include")) == built
    (copy / "factor.h").write_text("#define F 3\n")
    (first / "include" / "stdint.h").touch()
    assert [Binaries(cache).find(including(each / "include")) for each in (first, copy)] == [None, None]


def test_a_cpu_kernel_may_call_what_tilelangs_headers_declare():
    prelude = 'extern "C" inline float twice(float x) { return std::plus<float>()(x, x); }\n'
    op = doubling(lambda x: mapped(x, lambda value: T.call_extern("float32", "twice", value), prelude=prelude))
    assert_close(op(X), 2 * X)


def compiler(folder, text):
    path = folder / "compiler"
    path.write_text(f'#!/bin/sh\n{text}\nexec {shutil.which("g++")} "$@"\n')
    path.chmod(0o755)
    return str(path)


@pytest.mark.quick
def test_a_binary_follows_its_compiler_and_outlives_it(tmp_path, cache, monkeypatch):
    request = request_of(doubling(scaled(2.0)))
    built = kernels.obtain(request, Binaries(cache)).binary
    monkeypatch.setenv("CXX", compiler(tmp_path, '[ "$1" = --version ] && echo "g++ 99" && exit'))
    assert Binaries(cache).find(request) is None
    monkeypatch.delenv("CXX"), monkeypatch.setenv("PATH", "")
    assert Binaries(cache).find(request) == built


@pytest.mark.parametrize(
    "fault",
    ["echo 'stdio.h:1:1: error: broken' >&2; exit 1", "kill -TERM $$", "echo 'No space left on device' >&2; exit 1"],
)
def test_a_failing_compiler_is_told_from_a_failing_kernel(fault, tmp_path, monkeypatch):
    (bad,) = build([request_of(doubling(lambda x: mapped(x, lambda value: value, prelude="nonsense\n"))).program])
    assert type(bad.error) is autotune.BuildError
    monkeypatch.setenv("CXX", compiler(tmp_path, fault))
    (stopped,) = build([request_of(doubling(scaled(2.0))).program])
    assert (type(stopped), type(stopped.error)) == (Failed, MachineError)


def test_kernels_share_a_binary_only_if_they_are_one_program_and_a_library_only_if_their_macros_agree():
    def kernel(x, factor, idle):
        return mapped(x, lambda value: 2 * value, prelude=f"#define FACTOR {factor}\n")

    op = doubling(kernel, space={"factor": [2, 3], "idle": [0, 1]})
    results = list(
        build([request_of(op, {"factor": factor, "idle": idle}).program for factor in (2, 3) for idle in (0, 1)])
    )
    assert [type(each) for each in results] == [Built, Built]
    assert [len({kernel["symbol"] for kernel in each.descriptors.values()}) for each in results] == [1, 1]


@pytest.fixture
def register():
    names = ("tilelang_callback_cuda_postproc", "tilelang_callback_cuda_compile")
    stock = tvm_ffi.get_global_func(names[1])
    yield lambda index, function: tvm_ffi.register_global_func(names[index], function, override=True)
    tvm_ffi.register_global_func(names[1], stock, override=True)
    if tvm_ffi.get_global_func(names[0], allow_missing=True):
        tvm_ffi.remove_global_func(names[0])


def test_a_module_that_another_thread_is_still_importing_has_no_callbacks(monkeypatch):
    for name in ("tvm_ffi", "tilelang.cuda.backend"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    assert callbacks.identity("cuda", lambda: pytest.fail("it traced")) == []


@pytest.mark.nvcc
def test_a_binary_follows_what_callbacks_do_to_its_code(register, cache, monkeypatch):
    request, binaries = request_of(doubling(scaled(2.0)), device=H100), Binaries(cache)
    register(0, lambda code, target: f"{code}// {os.environ['NOTE']}\n")
    monkeypatch.setenv("NOTE", "first")
    for result in build([request.program]):
        (built,) = binaries.add(result.library, result.descriptors.values())
    assert (binaries.find(request), built.descriptor["headers"]) == (built, {})
    monkeypatch.setenv("NOTE", "second")
    assert binaries.find(request) is None
    monkeypatch.setenv("NOTE", "first")
    register(1, lambda code, target, options: bytearray())
    assert binaries.find(request) is None


def test_a_new_thread_tells_tilelangs_call_of_nvcc_from_another(register):
    request = request_of(doubling(scaled(2.0)), device=H100)

    def in_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(callbacks.identity, "cuda", lambda: request.program).result()

    assert in_a_new_thread() == []
    register(1, lambda *arguments: pytest.fail("it was run"))
    assert len(in_a_new_thread()) == 1


def test_a_cu_file_is_part_of_the_program(tmp_path):
    path = tmp_path / "kernel.cu"

    def kernel():
        @T.prim_func
        def main(x: T.Tensor((8,), "float32"), out: T.Tensor((8,), "float32")):
            T.CUDASourceCodeKernel(1, threads=8, source_code_or_path=path)

        return main

    keys = set()
    for factor in (2, 3):
        body = f"out[threadIdx.x] = {factor} * x[threadIdx.x];"
        path.write_text(f'extern "C" __global__ void main_kernel(float* out, float* x) {{ {body} }}\n')
        keys.add(request_of(doubling(kernel), device=H100).program.key)
    assert len(keys) == 2


def test_another_process_finds_the_same_key():
    code = """
        import json
        from small_kernels import doubling, mapped, request_of
        print(json.dumps(request_of(doubling(lambda x: mapped(x, lambda value: value * 2.0))).program.key))
    """
    assert python(code, PYTHONHASHSEED="7") == key(scaled(2.0))


def test_a_built_in_kernel_that_is_edited_after_its_import_is_not_written_down(cache, monkeypatch):
    request = request_of(autotune.ops.neg)
    request = request_of(autotune.ops.neg, request.op.default_config(request.workload, request.device))
    path = programs.Programs(cache).path(request)
    monkeypatch.setattr(programs, "_stamps", dict)
    programs.Programs(cache).of(request)
    assert not path.exists()
    monkeypatch.undo()
    assert programs.Programs(cache).of(request).program in path.read_text()


def test_two_dynamic_sizes_of_one_name_may_differ(cache):
    def kernel():
        n, m = T.dynamic("size"), T.dynamic("size")

        @T.prim_func
        def main(x: T.Tensor((n,), "float32"), y: T.Tensor((m,), "float32"), out: T.Tensor((n,), "float32")):
            with T.Kernel(n, threads=1) as i:
                out[i] = x[i] + y[m - 1]

        return main

    sizes = {"x": {0: "n"}, "y": {0: "m"}}
    op = autotune.op(autotune.Template(kernel), name="plus_last", dynamic=sizes)(lambda x, y: x + y[-1])
    assert op(torch.zeros(3), torch.arange(5.0)).tolist() == [4, 4, 4]
