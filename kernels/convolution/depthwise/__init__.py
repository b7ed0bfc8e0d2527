"""Depthwise convolutions on CUDA, computed directly."""
