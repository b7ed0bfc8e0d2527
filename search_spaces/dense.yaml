# Knobs of dense and grouped convolutions. The validity rules are in kernels/convolution/dense/*_geometry.py.
cuda:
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
