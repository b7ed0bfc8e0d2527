"""A pointwise computation as data, which one kernel can evaluate whatever it is.

values.py        `Value`: operators and PyTorch's functions on it build an expression
steps.py         `Formula`: that expression as a list of steps
promotion.py     the dtype of each step
derivatives.py   from an expression to those of its gradients
interpreter.py   runs a formula in PyTorch
c_math.py        the C functions that a kernel calls for each step

`../arithmetic.py` turns a formula into TileLang expressions. Nothing here imports TileLang.
"""
