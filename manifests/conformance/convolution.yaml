# Awkward sizes for the conformance test. A dense float32 row has the tolerance of TF32 unless it says `conv_tf32: false`.
conv2d:
  workloads:
    - {input_shape: [3, 10, 13, 22], weight_shape: [14, 5, 3, 2], bias_shape: [14], stride: [2, 1], padding: [1, 2], dilation: [1, 2], groups: 2, dtypes: [bfloat16], devices: [cuda]}
    - {input_shape: [2, 24, 9, 14], weight_shape: [48, 1, 2, 4], bias_shape: [48], padding: [0, 1, 1, 2], groups: 24, memory_format: channels_last}

conv2d_input_gradient:
  workloads:
    - {grad_out_shape: [3, 11, 7, 6], weight_shape: [11, 7, 3, 3], input_size: [3, 7, 14, 17], stride: [2, 3], padding: 1, dtypes: [bfloat16]}
    - {grad_out_shape: [2, 6, 11, 17], weight_shape: [6, 1, 5, 3], input_size: [2, 3, 13, 19], padding: 1, dilation: [1, 2], groups: 3}

conv2d_weight_gradient:
  workloads:
    - {grad_out_shape: [5, 9, 10, 7], input_shape: [5, 13, 21, 15], weight_size: [9, 13, 3, 2], stride: 2, dtypes: [float16], memory_format: channels_last}
    - {grad_out_shape: [3, 40, 11, 12], input_shape: [3, 40, 11, 12], weight_size: [40, 1, 3, 3], padding: 2, dilation: 2, groups: 40, memory_format: channels_last, devices: [cuda]}
