"""The main loop that matrix products and convolutions share on Hopper. Start with loop.py.

For kernels, which import TileLang:
    loop          the loader, and the warps that multiply
    jobs          which tile a block takes in each turn, and which part of the depth
    boxes         what the loader asks of TMA in each step
    results       the epilogue, which turns sums into results and stores them
    shares        the second launch of a product whose depth is split, in all its tiles or in the last wave's
    tma, wgmma    the copy engine and the tensor cores

For declarations, which must not:
    product       what a family says of its problem: its sizes, and where the tiles of its operands lie
    tiling        how a config cuts a product, and whether it is valid
    defaults      the config of an untuned call
"""
