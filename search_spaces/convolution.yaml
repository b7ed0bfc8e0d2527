# Knobs of conv2d and its gradients. The validity rules are in kernels/convolution/*/geometry.py.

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
