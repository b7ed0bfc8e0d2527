"""PyTorch's embedding layers, plain and quantization-aware, on tuned kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.ao.nn import qat

from autotune import Layer, register_function, register_layer
from autotune.watching import is_left_to_torch, is_watched

from ..pieces.modules import torch_forward, weight_of
from . import indices
from .definition import embedding, embedding_bag, qat_embedding, qat_embedding_bag
from .observing import table_of

__all__ = ["Embedding", "EmbeddingBag", "QATEmbedding", "QATEmbeddingBag"]

register_function(torch.nn.functional.embedding, embedding)
register_function(torch.nn.functional.embedding_bag, embedding_bag)


def _serve(layer: Any, theirs: Any, function: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    if layer.is_monkeypatched():
        return theirs.forward(layer, *inputs)
    if is_watched() or _has_no_shape(inputs[0]):
        return layer._torch_forward(*inputs)
    return function(layer, *inputs)


def _has_no_shape(input: object) -> bool:
    """The ops refuse a strided nested tensor, which PyTorch's layer takes."""
    return isinstance(input, Tensor) and input.is_nested and input.layout == torch.strided


def _look_up(layer: torch.nn.Embedding, input: Tensor, table: Tensor | None = None) -> Tensor:
    options = (layer.padding_idx, layer.max_norm, layer.norm_type, layer.scale_grad_by_freq, layer.sparse)
    return embedding.nowait(input, weight_of(layer) if table is None else table, *options)


def _pool(
    layer: torch.nn.EmbeddingBag,
    input: Tensor,
    offsets: Tensor | None,
    per_sample_weights: Tensor | None,
    table: Tensor | None = None,
) -> Tensor:
    return embedding_bag.nowait(
        input,
        weight_of(layer) if table is None else table,
        offsets,
        layer.max_norm,
        layer.norm_type,
        layer.scale_grad_by_freq,
        layer.mode,
        layer.sparse,
        per_sample_weights,
        layer.include_last_offset,
        layer.padding_idx,
    )


def _look_up_quantized(layer: qat.Embedding, input: Tensor) -> Tensor:
    table, quantization = table_of(layer)
    if not quantization:
        return _look_up(layer, input, table)
    options = (layer.padding_idx, layer.scale_grad_by_freq, layer.sparse)
    if indices.needs_flattening(input):
        return qat_embedding.nowait(indices.flattened(input), table, *options, **quantization).view(
            *input.shape, table.shape[1]
        )
    return qat_embedding.nowait(input, table, *options, **quantization)


def _pool_quantized(
    layer: qat.EmbeddingBag, input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None
) -> Tensor:
    table, quantization = table_of(layer)
    if not quantization:
        return _pool(layer, input, offsets, per_sample_weights, table)
    bags: dict[str, Any] = {"input": input, "offsets": offsets, "per_sample_weights": per_sample_weights}
    bags["include_last_offset"] = layer.include_last_offset
    return qat_embedding_bag.nowait(
        weight=table,
        scale_grad_by_freq=layer.scale_grad_by_freq,
        mode=layer.mode,
        sparse=layer.sparse,
        padding_idx=layer.padding_idx,
        **bags | indices.tidied_bags(**bags),
        **quantization,
    )


def _uncompiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A QAT layer branches on its buffers, as PyTorch's does, so it cannot be part of a graph."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


@register_layer
class Embedding(Layer, torch.nn.Embedding, replaces=torch.nn.Embedding, stands_for=["embedding"]):
    """`torch.nn.Embedding`, on tuned kernels."""

    _torch_forward = torch_forward(torch.nn.Embedding)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips this block, and only in this spelling
            if is_left_to_torch(embedding.nowait, input):
                return torch.nn.Embedding.forward(self, input)
            return _serve(self, torch.nn.Embedding, _look_up, input)
        return self._torch_forward(input)


@register_layer
class EmbeddingBag(Layer, torch.nn.EmbeddingBag, replaces=torch.nn.EmbeddingBag, stands_for=["embedding_bag"]):
    """`torch.nn.EmbeddingBag`, on tuned kernels."""

    _torch_forward = torch_forward(torch.nn.EmbeddingBag)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():
            return _serve(self, torch.nn.EmbeddingBag, _pool, input, offsets, per_sample_weights)
        return self._torch_forward(input, offsets, per_sample_weights)


@register_layer
class QATEmbedding(Layer, qat.Embedding, replaces=qat.Embedding, stands_for=["embedding"]):
    """`torch.ao.nn.qat.Embedding`, which quantizes only the rows that are looked up."""

    _torch_forward = torch_forward(qat.Embedding)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return _serve(self, qat.Embedding, _uncompiled(_look_up_quantized), input)
        return self._torch_forward(input)


@register_layer
class QATEmbeddingBag(Layer, qat.EmbeddingBag, replaces=qat.EmbeddingBag, stands_for=["embedding_bag"]):
    """`torch.ao.nn.qat.EmbeddingBag`, which quantizes only the rows that are looked up."""

    def _torch_forward(self, input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None) -> Tensor:
        """PyTorch's own has no annotations, so TorchScript would not let it be passed None."""
        return torch.nn.functional.embedding_bag(
            input,
            self.weight_fake_quant(self.weight),
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():
            return _serve(self, qat.EmbeddingBag, _uncompiled(_pool_quantized), input, offsets, per_sample_weights)
        return self._torch_forward(input, offsets, per_sample_weights)
