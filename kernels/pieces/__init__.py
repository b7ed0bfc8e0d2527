"""What the families share.

For kernels, which import TileLang:
    signatures    the types of a `prim_func`'s parameters
    buffers       small macros for buffers and indices
    vectors, sums wide loads and stores, and reductions, on CUDA
    halves        16-bit floats on a CPU
    half_vectors  float16 there, with the processor's own conversions
    hopper/       the main loop of matrix products and convolutions on Hopper

For declarations, which must not:
    types, sizes  type aliases, constants and arithmetic
    passes        TileLang's options
    spaces        where a family's search space lies
    modules       helpers for layers
"""
