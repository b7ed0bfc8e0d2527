"""Under torch.compile, returned logits get no gradient of zeros, and the loss is our operator."""

import copy
from functools import partial

import language_models as lm
import pytest
import torch
import torch.nn.functional as F
from helpers import served_by
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close

import autotune
from autotune.patching import compiled_loss

WORDS = torch.randint(lm.WORDS, (3, 6), generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
with_operators = pytest.mark.usefixtures("with_operators")


@pytest.fixture(autouse=True)
def small_sizes_count(monkeypatch):
    monkeypatch.setattr(compiled_loss, "FEWEST_LOGITS", 1)
    monkeypatch.setattr(compiled_loss, "are_differentiated", False)
    torch.compiler.reset()


class Model(nn.Module):
    def __init__(self, loss=lm.next_word_loss, width=lm.WIDTH):
        super().__init__()
        self.table, self.head, self.loss = nn.Embedding(lm.WORDS, width), nn.Linear(width, lm.WORDS), loss

    def forward(self, words):
        logits = self.head(self.table(words).sin())
        return self.loss(logits, words), logits


class Compiled:
    def __init__(self, model, **options):
        self.graphs, self.patched = [], autotune.patch(copy.deepcopy(model), only=nn.Linear)
        backend = aot_autograd(fw_compiler=self.keep, bw_compiler=self.keep)
        self.run = torch.compile(self.patched, backend=backend, fullgraph=True, **options)

    def keep(self, graph, inputs):
        self.graphs.append(graph)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    @property
    def has_operator(self):
        return "autotune.cross_entropy" in self.graphs[-2].code

    @property
    def takes_gradient_of_logits(self):
        inputs = self.graphs[-1].graph.find_nodes(op="placeholder")
        return any(each.name.startswith("tangents") and lm.WORDS in each.meta["val"].shape[-1:] for each in inputs)


def step(model, words=WORDS, use=lambda loss, logits: loss.sum()):
    results = model(words)
    return results, torch.autograd.grad(use(*results), [*model.parameters()])


def with_options(logits, labels, **options):
    return nn.CrossEntropyLoss(ignore_index=int(labels.shape[1]), **options)(logits.flatten(0, 1), labels.flatten())


def overwritten(logits, labels):
    wide = logits.float().view(-1, lm.WORDS)
    wide[:, 0] = 0
    return F.cross_entropy(wide, labels.flatten())


LOSSES = {  # whether the loss is the operator, and whether the backward graph takes a gradient for the logits
    "padded": (lm.next_word_loss, True, False),
    "options": (partial(with_options, label_smoothing=0.1, reduction="none"), True, False),
    "sliced": (lambda logits, labels: with_options(logits[:, :-1], labels[:, 1:]), False, False),
    "soft": (lambda logits, _: F.cross_entropy(logits.flatten(0, 1), torch.ones(18, lm.WORDS) / 4096), False, False),
    "with a penalty": (lambda logits, labels: lm.next_word_loss(logits, labels) + logits.mean(), False, True),
    "overwritten": (overwritten, False, True),
}


@with_operators
@pytest.mark.parametrize("name", LOSSES)
def test_only_a_plain_loss_is_rewritten(name):
    loss, *expected = LOSSES[name]
    compiled = Compiled(model := Model(loss))
    assert_close(step(compiled.run), step(model), **CLOSE)
    assert [compiled.has_operator, compiled.takes_gradient_of_logits] == expected


@with_operators
def test_returned_logits_can_be_differentiated_and_are_then_left_in_the_graph():
    compiled, both = Compiled(model := Model()), lambda loss, logits: loss + logits.sin().mean()
    for is_in_graph in (False, True):
        assert_close(step(compiled.run, use=both), step(model, use=both), **CLOSE)
        assert compiled.takes_gradient_of_logits == is_in_graph


@pytest.mark.usefixtures("without_builds")
def test_one_graph_serves_all_sizes_under_autocast():
    compiled = Compiled(model := Model(), dynamic=True)
    for words in (WORDS, WORDS[:2, :5].contiguous()):
        with torch.autocast("cpu"):
            assert_close(step(compiled.run, words), step(model, words), rtol=0.02, atol=2e-3)
    assert (len(compiled.graphs), compiled.has_operator, compiled.takes_gradient_of_logits) == (2, False, False)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_as_written(strict):
    program = torch.export.export(Compiled(model := Model()).patched, (WORDS,), strict=strict)
    assert not any("autotune" in str(node.target) or "detach" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(WORDS), model(WORDS))


@with_operators
def test_in_ddp(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        compiled = Compiled(model := Model(width=80))  # so that DDP splits the graph
        wrapped = nn.parallel.DistributedDataParallel(compiled.run, bucket_cap_mb=1)
        for each in (wrapped, model) * 2:
            each(WORDS)[0].backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(*([each.grad for each in part.parameters()] for part in (wrapped, model)), **CLOSE)
    assert any("autotune.cross_entropy" in graph.code for graph in compiled.graphs)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_on_a_card(mode):
    model, words = Model(width=64).cuda().bfloat16(), WORDS.cuda()
    patched = autotune.patch(copy.deepcopy(model), only=nn.Linear)
    compiled, expected = torch.compile(patched, mode=mode, fullgraph=True), step(model, words)
    with autotune.configure(allow_torch=True, on_miss="nearest"):
        for index in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            found, served = served_by(partial(step, compiled, words))
            assert_close(found, expected, rtol=0.05, atol=5e-3)
            assert found[0][1].grad_fn.name() == "_JoinedBackward"
            assert mode or index < 2 or served.get("default", 0) == 2  # the loss and its gradient
            autotune.wait()
