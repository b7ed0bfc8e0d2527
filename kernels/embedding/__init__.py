"""Embeddings and embedding bags, plain and quantization-aware, forward and backward."""

from .definition import embedding, embedding_bag

__all__ = ["embedding", "embedding_bag"]
