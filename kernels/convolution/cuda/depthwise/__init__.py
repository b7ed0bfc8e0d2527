"""Depthwise convolutions. They have no sum over channels, so they are bound by memory and need no tensor cores.

window.py, direct.py    the strategies
stencil.py              all three directions as one stencil
rows.py                 a thread's loads and stores
totals.py               the sums of a weight's gradient, across threads and blocks
"""
