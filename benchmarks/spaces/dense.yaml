conv2d:
  workloads:
    - {input_shape: [2, 64, 56, 56], weight_shape: [64, 64, 3, 3], padding: 1, dtypes: [float16]}
