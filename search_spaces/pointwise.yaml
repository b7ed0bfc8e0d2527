# Knobs of the unary ops, add and fused functions, and of the sums behind their broadcast gradients.
# The validity rules are in kernels/pointwise/cuda/configs.py and cpu/configs.py.
cuda:
  tiles:
    block: [128, 256, 512, 1024, 2048, 4096, 8192] # elements that a thread block takes at a time
    threads: [128, 256, 512]
    vector_bytes: [16, 8]
    persistent: [false, true] # a grid that fills the card once, and loops
  teams:
    threads: [128, 256, 512]
    team: [1, 4, 8, 16, 32, 128, 256, 512] # threads that share a sum
    resident: [0, 2, 4, 8] # blocks on a multiprocessor, reached by splitting each sum; 0: never split

cpu:
  runs:
    block: [1024, 256, 16384] # elements in a task
    vector_bytes: [64, 32] # the widest registers that the compiler may use
    parallel: [true, false]
  sums:
    block: [16, 64, 256] # sums kept side by side
    parallel: [true, false]
