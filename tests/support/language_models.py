"""A small language model whose parts are written as model libraries write them."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH, HEADS = 4096, 16, 2


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(WIDTH) + 0.5), 1e-5

    def forward(self, x):
        dtype, wide = x.dtype, x.to(torch.float32)
        square = wide.pow(2).mean(-1, keepdim=True)
        return self.weight * (wide * torch.rsqrt(square + self.eps)).to(dtype)


class TanhGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


class Gated(nn.Module):
    def __init__(self, activation=None, bias=False):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, 24, bias=bias), nn.Linear(WIDTH, 24, bias=bias)
        self.down, self.activation = nn.Linear(24, WIDTH, bias=bias), activation or nn.SiLU()

    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x))


def turned(x):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return torch.cat((-second, first), dim=-1)


def rotate_both(q, k, cos, sin, axis=1):
    cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    return (q * cos) + (turned(q) * sin), (k * cos) + (turned(k) * sin)


def decorated(function):
    """It makes a forward untraceable."""

    @functools.wraps(function)
    def wrapper(self, *args, **kwargs):
        try:
            return function(self, *args, **kwargs)
        finally:
            kwargs.clear()

    return wrapper


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    @decorated
    def forward(self, x, angles):
        q, k, v = (each(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        q, k = rotate_both(q, k, angles.cos().to(x.dtype), angles.sin().to(x.dtype))
        return (
            F.scaled_dot_product_attention(q.to(v.dtype), k.to(v.dtype), v, is_causal=True).transpose(1, 2).flatten(2)
        )


def next_word_loss(logits, labels):
    labels = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.float().view(-1, WORDS), labels.view(-1), ignore_index=-100, reduction="mean")


class LanguageModel(nn.Module):
    def __init__(self, loss=next_word_loss, bias=False):
        super().__init__()
        self.table, self.head, self.loss = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=bias), loss
        self.first, self.second, self.attention, self.mlp = Norm(), Norm(), Attention(), Gated()

    @decorated
    def forward(self, words, labels=None):
        x, size = self.table(words), WIDTH // HEADS
        speeds = torch.arange(size, device=x.device) % (size // 2) + 1
        x = x + self.attention(self.first(x), torch.arange(words.shape[1], device=x.device)[None, :, None] / speeds)
        logits = self.head(x + self.mlp(self.second(x)))
        return {"logits": logits, "loss": None if labels is None else self.loss(logits, labels)}
