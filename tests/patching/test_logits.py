"""A language model's loss without a float32 copy of its logits, and without the logits."""

import copy
import io
import pickle
from functools import partial

import language_models as lm
import pytest
import torch
import torch.nn.functional as F
from autotune_kernels.transformer import loss as chunked
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import autotune
from autotune import ops
from autotune.patching import heads

WORDS = torch.randint(lm.WORDS, (2, 12), generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
without_builds = pytest.mark.usefixtures("without_builds")


@pytest.fixture(autouse=True)
def small_sizes_count(monkeypatch):
    monkeypatch.setattr(heads, "FEWEST_LOGITS", 1)
    monkeypatch.setattr(heads, "FEWEST_DEFERRED_ROWS", 1)
    monkeypatch.setattr(chunked, "CHUNK_ROWS", 7)


LONG = torch.cat([WORDS, WORDS.flip(0)], 1)  # twice as many rows as the head has features, and more


def with_patched(fuse=True, dtype=torch.float32, **options):
    """After the one step in which it learns what becomes of its logits."""
    torch.manual_seed(0)
    model = lm.LanguageModel(**options).to(dtype)
    patched = autotune.patch(copy.deepcopy(model), fuse=fuse, verbose=False)
    step(patched)
    return model, patched


def gradients(model, loss):
    return torch.autograd.grad(loss, [*model.parameters()])


def step(model):
    loss = model(LONG, LONG)["loss"]
    return loss, gradients(model, loss.sum() * 0.5)


def is_deferred(logits):
    return type(logits) is not Tensor


def largest_allocation(work):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        work()
    return max(each.self_cpu_memory_usage for each in profiled.events())


def by_slices(logits, labels):
    return nn.CrossEntropyLoss()(logits[..., :-1, :].contiguous().view(-1, lm.WORDS), labels[..., 1:].reshape(-1))


def with_options(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=int(WORDS[0, 0]), **options)


LOSSES = {
    "padded": (lm.next_word_loss, True),
    "sliced": (by_slices, True),
    "one sequence": (lambda logits, labels: F.cross_entropy(logits[1], labels[1], reduction="sum"), True),
    "each": (partial(with_options, reduction="none"), True),
    "weighted": (partial(with_options, weight=torch.linspace(0.5, 2, lm.WORDS), label_smoothing=0.1), True),
    "twice": (lambda logits, labels: by_slices(logits, labels) + by_slices(logits, labels.flip(0)), True),
    "capped": (lambda logits, labels: lm.next_word_loss((logits / 3).tanh() * 3, labels), False),
    "with a penalty": (lambda logits, labels: by_slices(logits, labels) + logits.logsumexp(-1).mean(), False),
    "classes second": (lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels), False),
    "some words": (lambda logits, labels: F.cross_entropy(logits[0, :, :9], labels[0] % 9), False),
    "tagged": (lambda logits, labels: by_slices(logits, labels.as_subclass(Tagged)).as_subclass(Tensor), False),
    "checkpointed": (partial(checkpoint, by_slices, use_reentrant=False), False),
    "soft": (lambda logits, labels: F.cross_entropy(logits[0], torch.full_like(logits[0], 1e-3)), False),
}


@without_builds
@pytest.mark.quick
@pytest.mark.parametrize("name", LOSSES)
def test_logits_are_deferred_only_where_the_loss_alone_reads_them(name):
    loss, defers = LOSSES[name]
    model, patched = with_patched(loss=loss, bias=True)
    assert is_deferred(patched(LONG, LONG)["logits"]) == defers
    assert_close(step(patched), step(model), **CLOSE)


def test_neither_the_logits_nor_their_copy_take_memory(monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_ROWS", 24)
    model, size = lm.LanguageModel().bfloat16(), LONG.numel() * lm.WORDS * 2
    found = {"unpatched": largest_allocation(partial(step, model))}
    for fuse, reduction in ((False, "mean"), (True, "sum")):
        logits = torch.zeros(24 if fuse else 48, lm.WORDS, dtype=torch.bfloat16, requires_grad=True)
        loss = ops.cross_entropy(logits, LONG.view(-1)[: len(logits)], reduction=reduction, out_dtype=torch.float32)
        loss.backward()  # a direct call waits for the kernels
        patched = autotune.patch(copy.deepcopy(model), fuse=fuse, only=nn.Linear, verbose=False)
        with autotune.configure(allow_torch=True, on_miss="nearest"):
            step(patched)
            found[fuse] = largest_allocation(partial(step, patched))
            assert_close(step(patched), step(model), rtol=0.05, atol=2e-3)
    assert found == {"unpatched": 2 * size, False: size, True: size // 2}


class Tagged(Tensor):
    pass


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_inference_mode(logits):
    with torch.inference_mode():
        return logits[0].sum()


def changed_through_a_view(logits):
    wide, row = logits.float().clone(), logits[0]
    row.mul_(2)
    return logits * wide


USES = {
    "argmax": lambda logits: logits.argmax(-1),
    "a copy": lambda logits: logits.float()[:, 1:].clone() + 0,
    "cat": lambda logits: torch.cat([logits, logits]),
    "data": lambda logits: logits.data + 0,
    "numpy": lambda logits: logits.detach().numpy(),
    "list": lambda logits: logits[0, 0].tolist(),
    "text": lambda logits: len(repr(logits)) > 100,
    "pickle": lambda logits: pickle.loads(pickle.dumps(logits)),
    "save": saved_and_loaded,
    "in place": lambda logits: logits.div_(2).unsqueeze_(0) + torch.zeros(logits.shape),
    "view": changed_through_a_view,
    "inference": in_inference_mode,
    "a subclass": lambda logits: (logits + torch.ones(1).as_subclass(Tagged)).as_subclass(Tensor),
    "an op": ops.sigmoid,
    "compiled": torch.compile(lambda logits: logits.softmax(-1), backend="eager"),
}


@without_builds
@pytest.mark.parametrize("name", USES)
def test_deferred_logits_are_those_of_before_the_update(name):
    outcomes = []
    for model in with_patched():
        result = model(LONG, LONG)
        assert is_deferred(result["logits"]) == bool(outcomes)
        result["loss"].backward()
        torch.optim.SGD(model.parameters(), lr=100).step()
        outcomes.append(USES[name](result["logits"]))
    assert_close(*outcomes[::-1], **CLOSE)
    assert not is_deferred(model(LONG, LONG)["logits"])  # it has learned that they are needed


def retained(model, result):
    result["logits"].retain_grad()
    result["loss"].backward()
    return result["logits"].grad, model.head.weight.grad


def hooked(model, result):
    result["logits"].register_hook(lambda gradient: gradient * 3)
    return gradients(model, result["loss"])


def second_derivative(model, result):
    (first,) = torch.autograd.grad(result["loss"], model.head.bias, create_graph=True)
    return torch.autograd.grad(first.square().sum(), [*model.head.parameters(), model.mlp.down.weight])


def changed_in_part(model, result):
    result["logits"][1][2:].mul_(3)
    return gradients(model, result["logits"].square().mean() + result["loss"])


def twice(model, result):
    torch.autograd.grad(result["loss"] * 2, model.head.weight, retain_graph=True)
    return gradients(model, result["loss"])


@without_builds
@pytest.mark.parametrize(
    "use",
    [
        retained,
        hooked,
        second_derivative,
        twice,
        changed_in_part,
        lambda model, result: torch.autograd.grad(result["loss"], result["logits"]),
        lambda model, result: gradients(model, result["loss"] + result["logits"].square().mean()),
    ],
)
def test_gradients_pass_through_deferred_logits(use):
    expected, found = (use(model, model(LONG, LONG)) for model in with_patched(bias=True))
    assert_close(found, expected, **CLOSE)


@without_builds
def test_the_logits_are_real_where_they_must_be():
    model, patched = with_patched()
    assert not is_deferred(patched(LONG)["logits"])
    for _ in range(2):  # no backward pass has followed a call of this form
        assert not is_deferred(patched(LONG, labels=LONG)["logits"])
    assert not is_deferred(with_patched(fuse=False)[1](LONG, LONG)["logits"])
    for _ in range(2):
        with torch.inference_mode():
            assert_close(found := patched(LONG, LONG), model(LONG, LONG), **CLOSE)
        assert not is_deferred(found["logits"])
    loss = checkpoint(lambda: patched(LONG, LONG)["loss"], use_reentrant=False)
    assert_close(gradients(patched, loss * 0.5), step(model)[1], **CLOSE)
    seen = []
    hook = patched.head.register_forward_hook(lambda _, inputs, out: seen.append(out))
    patched(LONG, LONG)
    hook.remove()
    assert (type(seen[0]), vars(seen[0])) == (Tensor, {})
    assert is_deferred(patched(LONG, LONG)["logits"])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_around_the_loss_saves_the_same_in_both_passes(use_reentrant):
    model = lm.LanguageModel(loss=partial(checkpoint, lm.next_word_loss, use_reentrant=use_reentrant)).bfloat16()
    patched = autotune.patch(copy.deepcopy(model), fuse=True, only=nn.Linear, verbose=False)
    with autotune.configure(allow_torch=True, on_miss="torch"):
        for each in (model, patched) * 2:
            each(LONG, LONG)["loss"].backward()
    assert_close(patched.head.weight.grad, model.head.weight.grad)


def changed_after_the_copy(logits, labels):
    wide = logits.float()
    logits.mul_(2)
    return F.cross_entropy(wide[0], labels[0])


def changed_through_a_column(logits, labels):
    column, wide = logits[..., 0], logits.float()
    column.fill_(50)
    return F.cross_entropy(wide[0], labels[0])


@without_builds
@pytest.mark.parametrize(
    "loss",
    [
        changed_after_the_copy,
        changed_through_a_column,
        lambda logits, labels: logits.float(),
        torch.compile(lm.next_word_loss, backend="eager"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_float32_copy_is_a_copy(loss, mode):
    model = lm.LanguageModel(loss=loss).bfloat16()
    patched = autotune.patch(copy.deepcopy(model), fuse=True, only=nn.Linear, verbose=False)
    for _ in range(2):
        with mode():
            found = patched(LONG, LONG)
            assert_close(found["loss"] + 0, model(LONG, LONG)["loss"])
    assert type(found["loss"]) is type(found["logits"]) is Tensor


@without_builds
def test_under_autocast():
    model, patched = with_patched(loss=by_slices)
    with torch.autocast("cpu"):
        expected, found = model(LONG, LONG), patched(LONG, LONG)
    assert is_deferred(found["logits"])
    assert_close(gradients(patched, found["loss"]), gradients(model, expected["loss"]), rtol=0.05, atol=2e-3)
    assert_close(found, expected, rtol=0.02, atol=0.05)


@without_builds
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_linear_cross_entropy(dtype, reduction):
    tensors = [torch.randn(shape, dtype=torch.float64).to(dtype).requires_grad_() for shape in ((3, 9, 8), (11, 8), 11)]
    wide = [each.detach().double().requires_grad_() for each in tensors]
    target, options = torch.randint(11, (3, 9)), {"reduction": reduction, "ignore_index": 2, "label_smoothing": 0.1}
    found = ops.linear_cross_entropy(*tensors[:2], target, linear_bias=tensors[2], **options)
    expected = F.cross_entropy(F.linear(*wide).transpose(1, 2), target, **options)
    seed, close = torch.rand_like(found), {"rtol": 0, "atol": 200 * torch.finfo(dtype).eps}
    assert_close(found, expected.to(dtype), **close)
    found, expected = torch.autograd.grad(found, tensors, seed), torch.autograd.grad(expected, wide, seed.double())
    assert_close(found, expected, check_dtype=False, **close)


@without_builds
def test_linear_cross_entropy_with_nothing_to_score_and_with_bad_arguments():
    x, weight, ignored = torch.randn(20, 8, requires_grad=True), torch.randn(11, 8), torch.full((20,), -100)
    loss = ops.linear_cross_entropy(x, weight, ignored)
    assert loss.isnan()
    assert not torch.autograd.grad(loss, x)[0].any()
    with pytest.raises(autotune.ArgumentError, match=r"must be \(classes, features\)"):
        ops.linear_cross_entropy(x, weight.t(), ignored)
    with pytest.raises(autotune.ArgumentError, match="an int64 class for each row"):
        ops.linear_cross_entropy(x, weight, ignored[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("words", [50257, 30522, 50264])
def test_gradients_for_a_real_vocabulary_are_as_exact_as_pytorchs(words, monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_ROWS", 1024)
    hidden, weight = torch.randn(8192, 768, device="cuda") + 0.5, torch.randn(words, 768, device="cuda") * 0.02
    target = torch.randint(30000, (8192,), device="cuda")

    def derivatives(loss, dtype):
        leaves = [each.bfloat16().to(dtype).requires_grad_() for each in (hidden, weight)]
        return torch.autograd.grad(loss(*leaves, target), leaves)

    exact = derivatives(lambda x, w, target: F.cross_entropy(F.linear(x, w), target), torch.float32)
    found = [each.float() for each in derivatives(ops.linear_cross_entropy, torch.bfloat16)]
    # The sum over the rows is a last bias's gradient. It shows a small error that they all share.
    for ours, expected in (*zip(found, exact, strict=True), (found[0].sum(0), exact[0].sum(0))):
        assert (ours - expected).norm() < 0.01 * expected.norm()
