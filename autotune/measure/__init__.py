"""Checks and times kernels. This code runs in a worker process, which a bad kernel may kill."""
