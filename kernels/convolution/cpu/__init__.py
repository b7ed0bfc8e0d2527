"""Convolutions of any kind on a CPU."""
