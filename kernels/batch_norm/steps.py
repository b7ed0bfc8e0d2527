"""How models write the operations that can be fused after a batch norm."""

import operator

import torch
import torch.nn.functional as F
from torch import nn

from autotune import Step

_CLAMPS = (torch.clamp, torch.clamp_, torch.clip, torch.clip_, "clamp", "clamp_", "clip", "clip_")

ADD = Step("add", (operator.add, operator.iadd, torch.add, "add", "add_"), binary=True)
RELU = Step("relu", (nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_"))

# Each is named as `batch_norm_activation` names it.
OTHER_ACTIVATIONS = (
    Step("relu6", (F.relu6,)),
    Step("relu6", (nn.ReLU6, nn.Hardtanh, F.hardtanh, F.hardtanh_), options={"min_val": 0, "max_val": 6}),
    Step("clamp6", _CLAMPS, options={"min": 0, "max": 6}),
    Step("silu", (nn.SiLU, F.silu)),
    Step("silu", (nn.Sigmoid, F.sigmoid, torch.sigmoid, torch.special.expit, "sigmoid"), gate=True),
    Step("hardswish", (nn.Hardswish, F.hardswish)),
    Step("hardswish", (nn.Hardsigmoid, F.hardsigmoid), gate=True),
    Step("gelu", (nn.GELU, F.gelu)),
    Step("gelu", (F.gelu,), options={"approximate": "none"}),
    Step("gelu_tanh", (nn.GELU, F.gelu), options={"approximate": "tanh"}),
)
