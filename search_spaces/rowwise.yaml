# Knobs of the norms, softmax and cross entropy. The validity rules are in kernels/rowwise/cuda/configs.py and cpu/.
#
# On CUDA, `steps` is the most vectors of 16 bytes that a thread loads at once. Where a row stays in registers, it gets as
# many threads as that takes.
cuda:
  registers:
    steps: [1, 2, 3, 4, 6, 8]
    threads: [128, 256, 512] # a block takes as many rows as fit in these
    persistent: [false, true] # a grid that fills the card once, and loops over the rows
    resident: [1, 2, 3, 4] # its blocks on a multiprocessor
    stages: [1, 2, 3, 4] # its rows that are fetched ahead into shared memory, with the one at hand; 1: none
  cluster:
    steps: [2, 4, 8, 16]
    blocks: [2, 4, 8] # that share a row
  online:
    steps: [2, 4, 8]
    threads: [128, 256, 512, 1024]
    blocks: [1, 2, 4, 8]
  columns:
    steps: [4, 8, 16, 32]
    threads: [128, 256]

cpu:
  rows:
    block: [1, 16, 64] # rows in a task
    lanes: [32, 64, 128] # the parts in which each sum is kept
    parallel: [true, false] # whether all of PyTorch's threads are used
