"""Why `patch` traces as it does: its tracer beside `torch.fx.symbolic_trace` and Dynamo. Needs timm and transformers.

For each model: the seconds of CPU time that each adds to a first training step, and the batch norms that it shows to be
followed by an activation, or by an add and an activation. Dynamo's back end does nothing, so its time is a lower bound.
Before that, five small forwards show whether a trace keeps their meaning.
"""

import copy
import io
import re
import sys
import time
from contextlib import redirect_stderr, suppress

import timm
import torch
import transformers
from torch import fx, nn

import autotune

IMAGES, WORDS = torch.randn(2, 3, 64, 64), torch.randint(100, (2, 16))
MODELS = {
    **{
        name: (lambda name=name: timm.create_model(name), IMAGES)
        for name in ("resnet50", "mobilenetv2_100", "efficientnet_b0", "densenet121")
    },
    "MobileNetV2": (lambda: transformers.MobileNetV2Model(transformers.MobileNetV2Config()), IMAGES),
    "ResNet": (lambda: transformers.ResNetModel(transformers.ResNetConfig()), IMAGES),
    "GPT-2": (lambda: transformers.GPT2Model(transformers.GPT2Config(n_embd=48, use_cache=False)), WORDS),
}
ACTIVATION = re.compile("relu|silu|hardtanh|hardswish|gelu")


def seconds(work) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def step(model: nn.Module, input: torch.Tensor) -> None:
    model(input)[0].sum().backward()


def patterns(traced: fx.GraphModule) -> int:
    def name(node: fx.Node) -> str:
        target = type(traced.get_submodule(node.target)) if node.op == "call_module" else node.target
        return getattr(target, "__name__", str(target)).lower().replace("_", "")

    def after(node: fx.Node, skipped: tuple[str, ...]) -> fx.Node:
        node = next(iter(node.users), node)
        return after(node, skipped) if name(node) in skipped and node.users else node

    ends = {after(node, ("identity", "add", "iadd")) for node in traced.graph.nodes if "batchnorm" in name(node)}
    return sum(bool(ACTIVATION.search(name(end))) for end in ends)


def by_fx(module: nn.Module) -> int:
    """The outermost modules that it can trace."""
    if type(module).__module__.startswith("torch.nn.") and not module._modules:
        return 0
    with suppress(Exception):
        return patterns(fx.symbolic_trace(module))
    return sum(map(by_fx, module.children()))


def compare(model: nn.Module, input: torch.Tensor) -> str:
    plain = min(seconds(lambda: step(model, input)) for _ in range(2))
    patched, traced, report, counts = copy.deepcopy(model), copy.deepcopy(model), io.StringIO(), []
    with redirect_stderr(report):
        ours = seconds(lambda: step(autotune.patch(patched, fuse=True), input)) - plain
    fused = re.search(r"(\d+) fused", report.getvalue())
    symbolic = seconds(lambda: counts.append(by_fx(traced)))
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: counts.append(patterns(graph)) or graph.forward)
    dynamo = seconds(lambda: step(compiled, input)) - plain
    return (
        f"{ours:.1f} s, {fused[1] if fused else 0} | {symbolic:.1f} s, {counts[0]} | {dynamo:.1f} s, {sum(counts[1:])}"
    )


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bn, self.scale = nn.BatchNorm2d(3), 1


class Scales(Net):
    def forward(self, x):
        return self.bn(x).relu() * self.scale


class AddsInPlace(Net):
    def forward(self, x):
        out = before = self.bn(x).relu()
        out += x
        return before


class ComparesIdentities(Net):
    def forward(self, x):
        return self.bn(x).relu() * (2 if x.contiguous() is x else 3)


class TestsForNone(Net):
    def forward(self, x):
        return self.bn(x).relu() * (2 if x.grad is None else 3)


class Catches(Net):
    def forward(self, x):
        try:
            x = x.view(5, -1)
        except RuntimeError:
            x = -x
        return self.bn(x).relu()


def outcome(kind: type[Net], convert) -> str:
    """Of a call after an attribute has changed."""
    model, converted = kind(), convert(kind())
    model.scale = converted.scale = 2
    try:
        return "right" if torch.allclose(converted(IMAGES), model(IMAGES), atol=1e-4) else "wrong"
    except RuntimeError:
        return "raises"


def main() -> None:
    torch.set_num_threads(1)
    autotune.configure(on_miss="torch", allow_torch=True)
    warm = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU())  # imports are paid once, and not counted
    compare(warm, IMAGES)
    print("| forward | patch | symbolic_trace |\n|---|---|---|")
    tracers = (lambda model: autotune.patch(model, fuse=True, verbose=False), fx.symbolic_trace)
    for kind in Net.__subclasses__():
        print(f"| {kind.__name__} | {' | '.join(outcome(kind, tracer) for tracer in tracers)} |")
    print("\n| model | patch | symbolic_trace | Dynamo |\n|---|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        make, input = MODELS[name]
        print(f"| {name} | {compare(make().train(), input)} |", flush=True)


if __name__ == "__main__":
    main()
