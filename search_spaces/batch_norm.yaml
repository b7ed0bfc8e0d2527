# Knobs of the batch-norm ops. The validity rules are in kernels/batch_norm/*/configs.py.
#
# On CUDA, `block` is the elements that a thread block takes (0: whole channels), and `persistent` means that they
# stay on chip between the two passes.
cuda:
  channel:
    block: [0, 4096, 8192, 16384, 32768, 65536, 131072]
    threads: [32, 64, 128, 256, 384, 512, 768, 1024]
    persistent: [true, false]
    vector_bytes: [16, 8]
  columns:
    resident: [0, 1, 2, 4] # blocks on a multiprocessor; 0: a block has whole channels
    threads: [32, 64, 128, 256, 512, 1024]
    persistent: [true, false]
    group: [1, 2, 4, 8, 16, 32, 64, 128, 256] # channels in a block
    least_steps: [1, 4] # vectors for each thread, before a channel is split further
  grid:
    block: [8192, 12288, 16384, 24576, 32768, 49152, 65536, 90112]
    threads: [128, 256, 512, 1024]
    persistent: [true]
    resident: [1, 2, 4] # blocks on a multiprocessor
  flat:
    block: [512, 1024, 2048, 4096, 8192]
    threads: [128, 256, 512]
    persistent: [false, true] # here: a grid that fills the card once, and loops

# On CPU, `block` is how many sums are kept side by side, and `parallel` whether all of PyTorch's threads are used.
cpu:
  channel:
    block: [8, 16, 32, 64, 128]
    persistent: [true, false]
    parallel: [true, false]
  rows:
    block: [64, 256, 1024]
    parallel: [true, false]
  columns:
    block: [16, 64, 256, 1024, 4096]
    parallel: [true, false]
