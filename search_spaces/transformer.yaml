# Knobs of rotary_embedding and its gradient.
cuda:
  pairs:
    threads: [256, 128, 512]
    vector_bytes: [16, 8] # the widest load

cpu:
  rows:
    parallel: [true, false]
