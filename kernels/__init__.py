"""The built-in ops, a folder per family. Importing them does not import TileLang."""

from .batch_norm.definition import batch_norm, batch_norm_backward, batch_norm_relu
from .batch_norm.op_classes import BatchNormBwdOp, BatchNormFwdOp
from .convolution.definition import conv2d, conv2d_input_gradient, conv2d_weight_gradient
from .convolution.layers import Conv2dFwdOp
from .embedding.definition import embedding, embedding_bag
from .fake_quantize.fixed import fake_quantize_per_channel_affine, fake_quantize_per_tensor_affine
from .fake_quantize.learnable import (
    fake_quantize_learnable_per_channel_affine,
    fake_quantize_learnable_per_tensor_affine,
)
from .matmul.definition import addmm, linear, mm
from .matmul.op_classes import GemmFwdOp
from .pointwise import op_classes, unary
from .pointwise.add import add

__all__ = [
    "BatchNormBwdOp",
    "BatchNormFwdOp",
    "Conv2dFwdOp",
    "GemmFwdOp",
    "add",
    "addmm",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_relu",
    "conv2d",
    "conv2d_input_gradient",
    "conv2d_weight_gradient",
    "embedding",
    "embedding_bag",
    "fake_quantize_learnable_per_channel_affine",
    "fake_quantize_learnable_per_tensor_affine",
    "fake_quantize_per_channel_affine",
    "fake_quantize_per_tensor_affine",
    "linear",
    "mm",
]

_GENERATED = {**unary.OPS, **op_classes.CLASSES}
globals().update(_GENERATED)
__all__ += _GENERATED
