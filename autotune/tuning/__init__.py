"""Decides which workload gets which worker next, and what its trials add up to.

A `Run` has a `Study` for each workload and model of device. The `Scheduler` starts studies on an `Executor`, which is
this host (`local.py`) or a Ray cluster, and `finals.py` turns a finished study into a stored winner.
"""
