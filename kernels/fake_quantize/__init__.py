"""Fake quantization: per tensor and per channel, fixed and learnable."""
