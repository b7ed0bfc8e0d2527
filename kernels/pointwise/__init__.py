"""Pointwise ops: the unary ones, `add` and fused functions, all on one engine."""
