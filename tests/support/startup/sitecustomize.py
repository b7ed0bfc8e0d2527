"""Every Python process that the tests start runs this first, since conftest.py puts its folder on PYTHONPATH.

Importing PyTorch and TileLang makes millions of objects that live to the end. Searching them for garbage, during the
imports and again at exit, took a third of a short process's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
