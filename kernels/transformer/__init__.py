"""Rotary embedding, a language model's loss, and what `patch` finds in transformers. Start with `definition.py`."""

from .definition import rotary_embedding
from .loss import linear_cross_entropy

__all__ = ["linear_cross_entropy", "rotary_embedding"]
