"""The native call path: a C++ extension that keeps a warm call's key, allocation, launch and gradient out of Python.

It decides nothing. At a call that it has not seen, it asks calls.py, which translates the plan that Python has made.
extension.py builds and loads it, and its source is in src/.
"""

from .extension import building_into, wait

__all__ = ["building_into", "wait"]
