"""A pointwise function as one kernel. manifests/pointwise.yaml tunes it, forward and backward."""

import torch

import autotune


@autotune.fuse
def fused_hardswish(x):
    return x * torch.clamp(x + 3, 0, 6) / 6


if __name__ == "__main__":
    x = torch.randn(1024, 1024, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
    fused_hardswish(x).sum().backward()
    print(autotune.explain(fused_hardswish, x))
