"""`autotune.fuse`, which makes an op of a user's pointwise function.

definition.py   declares the function's forward and backward ops; read it first
tracing.py      runs the function on symbolic values, which gives its formula
parameters.py   tells its tensors from its numbers
constants.py    finds the outside names that it reads, so that a change to one is noticed
reference.py    its gradients in PyTorch
"""

from .definition import fuse

__all__ = ["fuse"]
