import gc
import weakref

import pytest
import tilelang
import tilelang.language as T
import torch
from helpers import workload_of

import autotune
from autotune import Template
from autotune.definition.reference import reference_hash

packed = []  # in this process


def tiled(x, w, tile, scribbles):
    (rows, width), batch = w.shape, x.shape[0]

    @T.prim_func
    def main(x: T.Tensor((batch, width)), w: T.Tensor((rows // tile, width, tile)), out: T.Tensor((batch, rows))):
        with T.Kernel(1, threads=32):
            for b, row in T.Parallel(batch, rows):
                out[b, row] = 0
                for k in T.serial(width):
                    out[b, row] += w[row // tile, k, row % tile] * x[b, k]
            if scribbles:
                w[0, 0, 0] = 7

    return main


class InTiles:
    """An object, so that its list is no part of the op's hash, and stays out of what workers are sent."""

    def __call__(self, w, tile):
        result = w.unflatten(0, (-1, tile)).transpose(1, 2).contiguous()
        packed.append(weakref.ref(result.untyped_storage()))
        return result

    def __reduce__(self):
        return (lambda: lambda w, tile: w.unflatten(0, (-1, tile)).transpose(1, 2)), ()


SPACE = [{"tile": 4, "scribbles": False}, {"tile": 8, "scribbles": False}, {"tile": 8, "scribbles": True}]


def make_op(name, pack=None, kernel=tiled, **options):
    template = Template(kernel, space=SPACE, packs={"w": pack or InTiles()})
    return autotune.op(template, name=name, dynamic={"x": {0: "batch"}}, **options)(lambda x, w: x @ w.T)


kept, fresh = make_op("packed_once", constants="w"), make_op("packed_each_time")


def packings(op, x, w):
    packed.clear()
    torch.testing.assert_close(op(x, w), x @ w.T)
    return len(packed)


def test_each_config_is_checked_and_timed_on_its_own_packing(device, cache):
    x, w = torch.randn(3, 5, device=device), torch.randn(16, 5, device=device)
    result = kept.tune(x, w, progress=False)
    failures = {trial.message for trial in result.trials if trial.status != "ok"}
    assert (len(result.trials), failures, result.config["scribbles"]) == (3, {"changed the packed w"}, False)
    assert [packings(kept, x, w) for _ in range(2)] == [1, 0]


def test_a_constant_is_packed_once_until_it_changes_and_its_packing_goes_with_it(device):
    x, w = torch.randn(3, 5, device=device), torch.nn.Parameter(torch.randn(16, 5, device=device))
    with torch.inference_mode():
        assert packings(kept, x, w) == 1
        (storage,) = packed
        assert packings(kept, x[:2], w.detach()) == 0
        other = torch.randn(16, 5, device=device)
        assert [packings(kept, x, each) for each in (other, other, w)] == [1, 0, 0]
    w.grad = torch.ones_like(w)
    with torch.no_grad():
        for change in (lambda: w[3].add_(1), torch.optim.SGD([w], lr=1, fused=True).step):
            change()
            assert [packings(kept, x, w) for _ in range(2)] == [1, 0]
        assert storage() is not None
        w.data = torch.randn_like(w)
        gc.collect()
        assert storage() is None
        assert packings(kept, x, w) == 1


def test_any_other_tensor_is_packed_in_every_call(device):
    x, w = torch.randn(3, 5, device=device), torch.randn(16, 5, device=device)
    assert packings(fresh, x, w) == 1
    w.data.mul_(2)
    assert packings(fresh, x, w) == 1


@pytest.mark.gpu
def test_a_graph_holds_a_constants_packing_and_sees_it_renewed():
    x, w, graph = torch.randn(3, 5, device="cuda"), torch.randn(16, 5, device="cuda"), torch.cuda.CUDAGraph()
    kept(x, w)
    packed.clear()
    with torch.cuda.graph(graph):
        out = kept(x, w)
    assert not packed
    kept(x, w.mul_(2))
    graph.replay()
    torch.testing.assert_close(out, x @ w.T)


def test_a_packing_of_the_wrong_shape_never_reaches_a_kernel_and_no_proof_outlives_an_edit():
    x, w = torch.randn(3, 5), torch.randn(16, 5)
    ops = [make_op("misshapen", pack) for pack in (lambda w: w[:8], lambda w: w[:4])]
    assert len({reference_hash(op.definition, workload_of(op, x, w)) for op in ops}) == 2
    plan = kept.dispatcher.plan(None, (x, w))
    with pytest.raises(autotune.DefinitionError, match=r"the packed w is .*\[2, 5, 4\].*declares .*\[4, 5, 4\]"):
        plan.launch(x, w[:8])


def test_an_eager_style_kernel_reads_its_sizes_from_the_packed_tensor():
    @tilelang.jit
    def first_rows(w):
        tiles, width, tile = T.const("tiles, width, tile")
        w: T.Tensor((tiles, width, tile), "float32")
        out = T.empty((tiles, width), "float32")
        with T.Kernel(1, threads=32):
            for i, k in T.Parallel(tiles, width):
                out[i, k] = w[i, k, 0]
        return out

    op = autotune.op(Template(first_rows, space={"step": [4]}, packs={"w": lambda w, step: w.view(-1, step, 5).mT}))
    w = torch.randn(16, 5)

    @op
    def every_fourth_row(w):
        return w[::4]

    assert torch.equal(every_fourth_row(w), w[::4])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"constants": "v"}, "constants names 'v'"), ({"mutates": "w"}, "mutates w, which so can be neither packed")],
)
def test_bad_declarations(options, message):
    with pytest.raises(autotune.DefinitionError, match=message):
        make_op("badly_packed", **options)
