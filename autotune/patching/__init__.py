"""`autotune.patch`: swaps a model's layers for tuned ones, and fuses them with what follows them.

Swapping changes a layer's class (classes.py) to one that an op family has registered (declarations.py).

A module that calls a registered function itself, or that has something to fuse, gets a new forward (forward.py), in
the way of `torch.compile`. Its own forward is run on proxies (module_tracer.py, object_tracer.py, function_tracer.py,
proxies.py), which yields a graph and guards (trace.py, metadata.py). Fusions are found in the graph (matching.py),
which then becomes a function (lowering.py) that serves every call whose guards hold. A forward that cannot be traced
runs as it was written, with ops in place of the functions (functions.py).

Patterns, such as a norm that is written out, are found in the same graph (terms.py, patterns.py, replacement.py), or in
that of a helper function (helpers.py). A language model's loss is found while it runs (heads.py, logits.py,
loss.py).

docs/architecture.md says why neither `torch.fx.symbolic_trace` nor Dynamo does the tracing.
"""
