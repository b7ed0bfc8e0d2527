"""What a CUDA kernel takes of the card, and of the compiler."""

import pickle
import struct
from unittest import mock

import pytest
from helpers import H100, request_for

import autotune
from autotune.backends.resources import LaunchError, features, require_launchable
from autotune.core.workload import TensorSpec
from autotune.store.trials import Trial

LAUNCH = {"blocks": 528, "threads": 256, "registers": 32, "spill_bytes": 0, "shared_bytes": 0}


@pytest.mark.parametrize(
    ("change", "held"),
    [({}, 8), ({"threads": 32}, 32), ({"registers": 65}, 3), ({"shared_bytes": 77_000}, 2), ({"registers": None}, 8)],
)
def test_waves_follow_the_scarcest_resource(change, held):
    assert features([LAUNCH | change], H100)["waves"] == round(528 / (132 * held), 4)


def test_unknown_features_are_left_out_and_the_rest_survive_the_log():
    known = features([LAUNCH | {"blocks": None}], H100)
    assert known == {"threads": 256, "registers": 32, "spill_bytes": 0, "shared_bytes": 0}
    trial = Trial({}, "ok", 1.0, features=known)
    assert Trial.from_json(trial.to_json()) == trial
    with pytest.raises(ValueError, match="wrong"):
        Trial.from_json(trial.to_json() | {"features": {"threads": "many"}})


@pytest.mark.parametrize(
    ("most", "name", "message"),
    [
        ({"shared_bytes": 232448}, "shared_bytes", "232449 bytes of shared memory"),
        ({"threads": 1024}, "threads", "1025 threads"),
        ({"threads": 384, "registers": 168}, "registers", "67584 registers"),
    ],
)
def test_a_block_may_take_all_that_the_card_has_and_no_more(most, name, message):
    require_launchable([LAUNCH | most], H100)
    with pytest.raises(LaunchError, match=message) as raised:
        require_launchable([LAUNCH, LAUNCH | most | {name: most[name] + 1}], H100)
    assert raised.value.features[name] == most[name] + 1


def machine_code(cubin):
    """The `.text` sections of an ELF file."""
    (table,), (size, count, of_names) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<3H", cubin, 0x3A)
    sections = [struct.unpack_from("<I20x2Q", cubin, table + index * size) for index in range(count)]
    names = cubin[sections[of_names][1] :]
    return [cubin[start : start + length] for name, start, length in sections if names.startswith(b".text", name)]


@pytest.fixture
def compiler_runs():
    from tilelang.contrib import nvcc

    with mock.patch.object(nvcc, "compile_cuda", wraps=nvcc.compile_cuda) as spy:
        yield spy.call_args_list


@pytest.mark.nvcc
def test_lean_headers_give_the_same_machine_code_and_name_the_real_files(monkeypatch):
    from tilelang.contrib import nvcc

    from autotune.backends.building import build

    real, cubins = nvcc.compile_cuda, []
    monkeypatch.setattr(
        nvcc, "compile_cuda", lambda *given, **named: cubins.append(real(*given, **named)) or cubins[-1]
    )
    op, matrix = autotune.ops.linear.definition, TensorSpec((1024, 1024), "bfloat16")
    workload = op.workload({"input": matrix, "weight": matrix, "bias": None})
    config = next(each for each in op.default_configs(workload, H100) if each["strategy"] == "hopper")
    program = request_for(op, workload, config, H100).program  # it includes TileLang's wgmma instructions
    (lean,) = (each.descriptors[program] for each in build([program]))
    monkeypatch.setattr("autotune.backends.cuda._is_plain", lambda kernel: False)
    (whole,) = (each.descriptors[program] for each in build([program]))
    assert machine_code(cubins[0]) == machine_code(cubins[1]) != []
    assert lean["toolchain"].keys() < whole["toolchain"].keys()
    assert any(path.endswith("mma_sm90_gmma_ext.hpp") for path in lean["toolchain"])
    assert (lean["built_with"], lean["launches"]) == (whole["built_with"], whole["launches"])


def program_of(threads=32, prelude=None):
    import tilelang.language as T

    from autotune.backends.program import Program

    @T.prim_func
    def main(out: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=threads, prelude=prelude):
            out[0] = 1

    return Program(main, "plain", H100, ["out"])


@pytest.mark.nvcc
def test_a_kernel_that_needs_more_headers_gets_them(compiler_runs):
    from autotune.backends.building import Built, build

    (result,) = build([program_of(prelude="using Unused = std::vector<int>;")])
    assert isinstance(result, Built)
    assert len(compiler_runs) == 2


@pytest.mark.nvcc
def test_too_many_threads_never_reach_the_compiler_and_cost_the_search_nothing(compiler_runs):
    from autotune.backends.building import build
    from autotune.workers.jobs.build import failure

    (result,) = build([program_of(threads=2048)])
    failed = pickle.loads(pickle.dumps(failure(0, result.error)))
    assert (failed.message, compiler_runs) == ("needs 2048 threads, and a block has 1024", [])
    assert Trial({}, failed.status, features=failed.features).is_free
