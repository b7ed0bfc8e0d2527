"""Dense and grouped convolutions, on tensor cores.

im2col.py, folded.py     two strategies on Hopper's main loop, each with its geometry in a `_configs.py`
gather.py                a strategy; product.py says which matrix product it computes, and operands.py fetches it
halo.py, halo_sums.py    two strategies; patches.py fetches their images
warps.py, memory.py      tensor-core instructions, and loads and stores
merge.py                 the second launch of a split sum
"""
