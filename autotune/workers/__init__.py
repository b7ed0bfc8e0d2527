"""The processes that build, check and time kernels, so that one that hangs or crashes costs the caller nothing.

A builder is handed programs. A runner is handed binaries, and the op's reference with the values that it reads.
`jobs/` and `serve.py` run in a worker; `pool.py`, `builds.py`, `prover.py` and `background.py` are the
caller's side.
"""
