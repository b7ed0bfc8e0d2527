"""Stands in for TileLang's own tuner. Each call of a tuned kernel becomes an op, which is searched as any other.

A runner imports `judging` and `supply`, and `show` imports `calls`. Those and this file must not import TileLang.
"""
