# Knobs of addmm, mm and linear. The validity rules are in kernels/matmul/*/configs.py.
#
# A block computes `rows` by `columns` of the result, in steps of `depth` along the reduced dimension.
cuda:
  ring:
    rows: [64, 128, 192, 256, 384]
    columns: [8, 16, 32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256]
    warpgroups: [1, 2, 3] # those that multiply
    alternate: [false, true] # whether each has tiles of its own, so that one multiplies during the other's epilogue
    multicast: [none, left, right] # the operand whose loads a cluster of two blocks shares
    swizzle: [1, 4, 8] # tiles are taken in strips of this height
    # Shares of the depth, which a second launch adds. `tail` splits only the last wave, among the idle multiprocessors.
    splits: [1, 2, 3, 4, 5, 7, 8, 11, 16, 22, 32, 44, 64, 128, tail]
    swap: [false, true] # whether the transpose is computed, since a tile's columns come in 8s but its rows in 64s
    trim: [false, true] # whether the tiles at the edges fetch only what exists, since TMA is slow to fill in zeros
  hopper:
    rows: [16, 64, 128, 256]
    columns: [32, 64, 128, 192, 256]
    depth: [32, 64, 128]
    stages: [2, 3, 4, 6, 8] # steps in shared memory at once
    threads: [128, 256] # those that multiply
    swizzle: [1, 4, 8] # tiles are taken in bands of this height
    splits: [1, 2, 3, 4, 6, 8, 16, 32] # shares of the reduced dimension, which a second launch adds
    persistent: [false, true] # a block per multiprocessor, which loops over the tiles
    cluster: [1, 2] # blocks that share each load of the right operand
  mma:
    rows: [16, 32, 64, 128]
    columns: [32, 64, 128, 256]
    depth: [32, 64]
    stages: [2, 3, 4]
    threads: [128, 256]
    swizzle: [1, 8]
    splits: [1, 2, 3, 4, 6, 8, 16, 32]
  fma:
    rows: [16, 32, 64, 128]
    columns: [32, 64, 128]
    depth: [16, 32]
    stages: [2, 3, 4]
    threads: [128, 256]
    swizzle: [1, 8]
    splits: [1, 2, 3, 4, 6, 8, 16, 32]

cpu:
  dots:
    lanes: [16, 32, 64] # the parts in which each sum is kept
    parallel: [true, false]
  blocked:
    rows: [24, 48, 96, 192, 384]
    columns: [64, 128, 256, 512]
    depth: [64, 128, 256, 512]
    lanes: [16, 32, 64] # the columns whose sums are in registers at once
    parallel: [true, false] # whether all of PyTorch's threads are used
