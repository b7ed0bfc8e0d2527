"""The CPU strategies of batch norm on several threads, and which untuned calls are left to PyTorch."""

from dataclasses import replace

import pytest
import torch
from autotune_kernels.batch_norm.cpu import configs
from autotune_kernels.batch_norm.definition import batch_norm_activation_backward
from conformance import check_requests
from helpers import H100, request_for, workload_of

import autotune
from autotune import ops
from autotune.core.device import choose


def test_float16_runs_of_every_kind_are_right_and_keep_their_threads(shared_cache, capfd):
    """Whole and ragged vectors, several runs in a plane or a row, folded samples, and rows that are left over."""
    device, requests = replace(choose("cpu"), units=3), []
    for shape, config in [
        ((2, 3, 2048), {"strategy": "channel", "block": 64, "persistent": True}),
        ((3, 2, 1225), {"strategy": "channel", "block": 64, "persistent": False}),
        ((3, 6, 4, 4), {"strategy": "columns", "block": 2}),  # a plane is one vector
        ((100, 8), {"strategy": "rows", "block": 32}),
        ((26, 42, 25), {"strategy": "rows", "block": 256}),
    ]:
        x, vector = torch.zeros(shape, dtype=torch.float16), torch.ones(shape[1])
        for op, arguments in [
            (ops.batch_norm_activation, (x, *[vector] * 4)),
            (batch_norm_activation_backward, (x, x, *[vector] * 4)),
        ]:
            workload = workload_of(op, *arguments, training=True, residual=x)
            requests.append(request_for(op.definition, workload, config | {"parallel": True}, device))
    check_requests(requests, shared_cache)
    assert "stays serial" not in capfd.readouterr().err


def test_a_large_mean_keeps_its_remainder_in_channels_that_fill_a_vector_of_two(shared_cache):
    """There g++ 12 takes a float64 that is rounded to float32, and widened again, for the value that it was."""
    op, device, requests = ops.batch_norm.definition, choose("cpu"), []
    for channels in (2, 6):
        workload = workload_of(ops.batch_norm, torch.zeros(7, channels), *[torch.ones(channels)] * 4, training=True)
        requests.append(request_for(op, workload, op.default_config(workload, device), device))
    check_requests(requests, shared_cache)


@pytest.mark.parametrize(
    ("shape", "dtype", "last", "options", "with_avx512", "without"),
    [
        ((8, 64, 32, 32), torch.float32, False, {}, "default", "default"),
        ((8, 64, 32, 32), torch.float16, True, {}, "default", "torch"),
        ((8, 64, 32, 32), torch.float16, False, {"training": True}, "default", "torch"),
        ((8, 64, 32, 32), torch.float16, False, {}, "default", "torch"),
        ((8, 64, 30, 30), torch.float16, False, {}, "torch", "torch"),
        ((2, 64, 7, 7), torch.bfloat16, False, {}, "torch", "torch"),
        ((8, 64, 32, 32), torch.float32, False, {"activation": "relu6"}, "default", "default"),
        ((8, 64, 32, 32), torch.float32, False, {"activation": "gelu"}, "default", "torch"),
        ((8, 64, 32, 32), torch.bfloat16, False, {"activation": "gelu"}, "torch", "torch"),
    ],
)
def test_untuned_batch_norms_that_would_lose(shape, dtype, last, options, with_avx512, without, cache, monkeypatch):
    op = ops.batch_norm_activation if "activation" in options else ops.batch_norm
    x = torch.zeros(shape, dtype=dtype).to(memory_format=torch.channels_last if last else torch.contiguous_format)
    arguments = (x, *(torch.ones(shape[1]) for _ in range(4)))
    assert not configs.loses_untuned(workload_of(op, *arguments, **options), H100)
    monkeypatch.setattr("autotune_kernels.batch_norm.cpu.geometry.converts_halves", lambda: True)
    for is_wide, source in ((True, with_avx512), (False, without)):
        monkeypatch.setattr(configs, "has_wide_vectors", lambda is_wide=is_wide: is_wide)
        with autotune.configure(allow_torch=True):
            assert autotune.explain(op, *arguments, **options).source == source
