# Shapes that have no shipped winner, and on which no default was chosen. For rowwise.py.
layer_norm:
  workloads:
    - &row {input_shape: [12288, 1600], dtypes: [bfloat16], tags: [speed]}
    - {<<: *row, input_shape: [50176, 192], dtypes: [float16]}
rms_norm:
  workloads:
    - {<<: *row, input_shape: [6000, 3072]}
softmax:
  workloads:
    - {<<: *row, input_shape: [24576, 1000], dtypes: [float16]}
cross_entropy:
  workloads:
    - {<<: *row, input_shape: [3000, 49152]}
