conv2d_weight_gradient:
  workloads:
    - grad_out_shape: [64, 192, 28, 28]
      input_shape: [64, 192, 28, 28]
      weight_size: [192, 1, 7, 7]
      padding: 3
      groups: 192
      memory_format: channels_last
      dtypes: [float16]
