"""The family's ops."""

from .fixed import fake_quantize_per_channel_affine, fake_quantize_per_tensor_affine
from .learnable import fake_quantize_learnable_per_channel_affine, fake_quantize_learnable_per_tensor_affine

__all__ = [
    "fake_quantize_learnable_per_channel_affine",
    "fake_quantize_learnable_per_tensor_affine",
    "fake_quantize_per_channel_affine",
    "fake_quantize_per_tensor_affine",
]
