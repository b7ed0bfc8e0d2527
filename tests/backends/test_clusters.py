"""TileLang lets every launch with clusters start early, so each must wait for the kernel before it."""

import pytest
import tilelang.language as T
import torch
from conformance import build_together
from helpers import H100, request_for, workload_of
from torch import Tensor

import autotune
from autotune.store.binaries import Binaries

WAIT = "cudaGridDependencySynchronize();"


def copier(x, cluster, waits):
    @T.prim_func
    def main(x: T.Tensor((256,), "float32"), out: T.Tensor((256,), "float32")):
        with T.Kernel(2, threads=128, cluster_dims=cluster if cluster > 1 else None) as block:
            if waits:
                T.pdl_sync()
            for i in T.Parallel(128):
                out[block * 128 + i] = x[block * 128 + i]

    return main


@autotune.op(autotune.Template(copier, device="cuda", space={"cluster": [1, 2], "waits": [False, True]}))
def copy_in_clusters(x: Tensor) -> Tensor:
    return x.clone()


@pytest.mark.nvcc
@pytest.mark.parametrize(("cluster", "waits", "count"), [(1, False, 0), (2, False, 1), (2, True, 1)])
def test_a_launch_with_clusters_waits_once_before_it_reads(cluster, waits, count, tmp_path):
    workload = workload_of(copy_in_clusters, torch.empty(256))
    request = request_for(copy_in_clusters.definition, workload, {"cluster": cluster, "waits": waits}, H100)
    build_together([request], tmp_path)
    kernel = Binaries(tmp_path).find(request).source.rpartition("__global__")[2]
    assert kernel.count(WAIT) == kernel.partition("x[")[0].count(WAIT) == count
    assert ("__restrict__" in kernel) == (not count)
