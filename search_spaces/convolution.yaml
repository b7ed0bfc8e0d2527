# Knobs of conv2d and its gradients. The validity rules are in the `configs.py` files under kernels/convolution.
cuda:
  # A tile of the matrix product; kernels/convolution/cuda/dense/im2col_configs.py says what its rows and columns are.
  im2col: &im2col
    rows: [64, 128, 192, 256, 384]
    columns: [32, 64, 96, 128, 160, 192, 224, 256]
    warpgroups: [1, 2, 3] # those that multiply
    alternate: [false, true] # whether each has tiles of its own, so that one multiplies during the other's epilogue
    multicast: [none, left, right] # the operand whose loads a cluster of two blocks shares
    swizzle: [1, 4, 8] # tiles are taken in strips of this height
    # Shares of the depth, which a second launch adds. `tail` splits only the last wave, among the idle multiprocessors.
    splits: [1, 2, 3, 4, 5, 7, 8, 11, 16, 22, 32, 44, 64, 128, tail]
  folded: *im2col
  # A tile of the matrix product. Its columns are what is contiguous in the result: pixels in NCHW, otherwise channels.
  gather:
    rows: [16, 32, 64, 128]
    columns: [16, 32, 64, 128]
    depth: [32, 64, 128]
    warps: [4, 8]
    stages: [2, 3, 4, 6]
    splits: [1, 2, 4, 8, 16, 32, 64, 128, 256] # of the depth; a second launch adds them
  halo:
    width: [16, 32, 64, 128] # of a tile, in pixels
    channels: [32, 64] # of the result, whose weights a block keeps
    strip: [2, 4] # rows of 16 pixels for each warp
    warps: [4, 8]
  halo_sums:
    height: [2, 4, 8]
    width: [16, 32, 64]
    outs: [32, 64, 128] # output and input channels of a block
    ins: [16, 32, 64]
  depthwise_window:
    threads: [128, 256]
    channels: [1, 2, 4] # input channels in a thread, if channels are last
    columns: [2, 4, 8] # output columns in a thread
    rows: [4, 8, 16, 32, 64] # about how many output rows a thread walks down
    steps: [2, 4, 8] # how many of them it loads for at once
    prefetch: [false, true] # whether it does so while it works on the ones before

# On CPU a vector is 16 floats, and sizes are lowered to divisors where tasks must be equal.
cpu:
  planes:
    band: [256, 1024, 4096] # pixels of the result that are computed from one packed copy of the source
    chunk: [16, 64, 256] # channels of the result, likewise
    tile: [1, 2, 4, 6] # channels whose sums are in registers
    vectors: [2, 3, 4, 6, 8, 12] # of sums, for each of those channels
  rows:
    band: [256, 1024, 4096]
    height: [4, 8] # rows whose sums are in registers
    vectors: [1, 2, 3, 4] # of sums, for each of those rows
  pixels:
    run: [1, 2, 4, 8, 16] # adjacent pixels that share their loads
    lanes: [16, 32, 64] # output channels side by side
