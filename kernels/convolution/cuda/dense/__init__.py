"""Dense and grouped convolutions, on tensor cores.

gather.py                a strategy; product.py says which matrix product it computes, and operands.py fetches it
halo.py, halo_sums.py    two strategies; patches.py fetches their images
warps.py, memory.py      tensor-core instructions, and loads and stores
merge.py                 the second launch of a split sum
"""
