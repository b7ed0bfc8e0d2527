"""The main loop that matrix products and convolutions share on Hopper. Start with loop.py.

For kernels, which import TileLang:
    loop          the loader, and the warps that multiply
    results       the epilogue, which turns sums into results and stores them
    shares        the second launch of a product whose depth is split
    tma, wgmma    the copy engine and the tensor cores

For declarations, which must not:
    product       what a family says of its problem: its sizes, and where the tiles of its operands lie
    tiling        how a config cuts a product, and whether it is valid
    defaults      the config of an untuned call
"""
