"""`autotune.patch`: swaps a model's layers for tuned ones, and fuses them with what follows them.

Swapping changes a layer's class (classes.py) to one that an op family has registered (declarations.py).

Fusing gives a module a new forward (forward.py), in the way of `torch.compile`: its own forward is run on proxies
(module_tracer.py, function_tracer.py, proxies.py), which yields a graph and guards (trace.py). Fusions are found in the
graph (matching.py), which then becomes a function (lowering.py) that serves every call whose guards hold.

`torch.fx.symbolic_trace` has no guards, and lets a forward change its module while it is traced. Dynamo has them, but
takes seconds to start and would compile the whole model.
"""
