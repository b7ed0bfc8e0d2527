"""`autotune.fuse`, which makes an op of a user's function, on the kernels of the pointwise and matmul families.

decorator.py    names the op
pointwise.py    declares the function's forward and backward ops; read it first
linear.py       does so for a function that begins with `F.linear`
tracing.py      runs the function on symbolic values, which gives its formula
parameters.py   tells its tensors from its numbers
constants.py    finds the outside names that it reads, so that a change to one is noticed
reference.py    its gradients in PyTorch
"""

from .decorator import fuse

__all__ = ["fuse"]
