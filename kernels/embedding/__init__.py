"""Embeddings and embedding bags, plain and quantization-aware, forward and backward."""
