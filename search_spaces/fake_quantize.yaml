# Knobs of the fake quantization ops. The validity rules are in kernels/fake_quantize/*/configs.py.
#
# On CUDA, `steps` is how many vectors of up to 16 bytes a thread loads from each tensor before it uses the first.
cuda:
  flat:
    threads: [128, 256, 512]
    steps: [1, 2, 4, 8]
    persistent: [false, true] # a grid that fills the card once, and loops
  planes: &sums
    threads: [128, 256, 512]
    steps: [1, 2, 4]
    turns: [1, 4, 16] # how often a block repeats its steps before it adds up its sums
  columns: *sums

# On CPU, `piece` is the elements in one pass of the inner loop, and `parallel` whether all of PyTorch's threads are used.
cpu:
  pieces:
    piece: [64, 256, 1024]
    parallel: [true, false]
