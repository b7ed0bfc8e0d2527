# Knobs of the norms, softmax and cross entropy.
cpu:
  rows:
    block: [1, 16, 64] # rows in a task
    lanes: [32, 64, 128] # the parts in which each sum is kept
    parallel: [true, false] # whether all of PyTorch's threads are used
