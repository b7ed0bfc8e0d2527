"""Trains ResNet-50 on random data. Only the line that calls `autotune.patch` is ours.

autotune record -o model.yaml -- python train.py --channels-last --steps 1
autotune tune model.yaml
python train.py --channels-last
"""

import argparse

import torch
import torchvision

import autotune


def make_model(layout: torch.memory_format) -> torch.nn.Module:
    torch.manual_seed(0)
    return torchvision.models.resnet50().to("cuda", memory_format=layout)


def make_batch(size: int, layout: torch.memory_format) -> tuple[torch.Tensor, torch.Tensor]:
    images = torch.randn(size, 3, 224, 224, device="cuda").to(memory_format=layout)
    return images, torch.randint(1000, (size,), device="cuda")


def step(model, optimizer, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--no-fuse", action="store_true")
    parser.add_argument("--all-layers", action="store_true", help="the convolutions too, which take longer to tune")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    layout = torch.channels_last if arguments.channels_last else torch.contiguous_format

    only = torch.nn.Module if arguments.all_layers else torch.nn.BatchNorm2d
    model = autotune.patch(make_model(layout), fuse=not arguments.no_fuse, only=only)

    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), make_batch(arguments.batch, layout)
    for _ in range(arguments.steps):
        loss = step(model, optimizer, *batch)
    print(f"loss {loss:.3f}; calls served by {autotune.stats()}")
