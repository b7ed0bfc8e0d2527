"""2-D convolution and its gradients, and a convolution with the batch norm after it."""

from .definition import conv2d, conv2d_input_gradient, conv2d_weight_gradient
from .normalised.definition import conv2d_batch_norm, conv2d_batch_norm_activation, conv2d_batch_norm_relu
from .op_classes import Conv2dFwdOp

__all__ = [
    "Conv2dFwdOp",
    "conv2d",
    "conv2d_batch_norm",
    "conv2d_batch_norm_activation",
    "conv2d_batch_norm_relu",
    "conv2d_input_gradient",
    "conv2d_weight_gradient",
]
