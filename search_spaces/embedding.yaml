# Knobs of the embedding ops. The validity rules are in kernels/embedding/cuda/configs.py.
#
# On CUDA a team of up to 32 threads takes a row. `chunks` is the vectors of it that each thread holds, so more chunks
# make a smaller team. `unroll` is the rows that a team loads at once, or in `counted` and `radix` the rows that it writes.
cuda:
  gather:
    chunks: [1, 2, 4]
    unroll: [1, 2, 4]
    threads: [128, 256]
  pool:
    chunks: [1, 2, 4]
    unroll: [2, 4, 8, 16]
    threads: [64, 256]
  scan:
    chunks: [1, 2]
    unroll: [2, 4, 8, 16]
    threads: [64, 128]
  counted:
    chunks: [1, 2]
    unroll: [2, 4, 8]
    piece: [64, 32] # a row with this many lookups is summed in pieces, by many teams
  radix:
    chunks: [1, 2]
    unroll: [2, 4, 8]
    piece: [64]
  spread: &single
    chunks: [1, 2, 4]
    threads: [128, 256]
  dot: *single
  clip: *single

# On CPU, `ahead` is how many lookups early a row is prefetched, and `grain` the fewest elements that are worth waking
# PyTorch's other threads for. The first value of each is the default.
cpu:
  gather: &prefetching
    ahead: [16, 4, 8, 32]
    grain: [32768, 4096, 262144]
  pool: *prefetching
  dot: *prefetching
  counted: *prefetching
  spread:
    grain: [32768, 4096, 262144]
  clip:
    ahead: [16, 4]
