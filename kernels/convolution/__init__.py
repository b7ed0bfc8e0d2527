"""2-D convolution and its gradients."""

from .definition import conv2d, conv2d_input_gradient, conv2d_weight_gradient
from .op_classes import Conv2dFwdOp

__all__ = ["Conv2dFwdOp", "conv2d", "conv2d_input_gradient", "conv2d_weight_gradient"]
