# Awkward sizes for the conformance test. A dense float32 row has the tolerance of TF32 unless it says `conv_tf32: false`.
conv2d:
  workloads:
    - {input_shape: [3, 10, 13, 22], weight_shape: [14, 5, 3, 2], bias_shape: [14], stride: [2, 1], padding: [1, 2], dilation: [1, 2], groups: 2, dtypes: [bfloat16], devices: [cuda]}
    - {input_shape: [2, 24, 9, 14], weight_shape: [48, 1, 2, 4], bias_shape: [48], padding: [0, 1, 1, 2], groups: 24, memory_format: channels_last}
    - {input_shape: [3, 24, 21, 38], weight_shape: [40, 24, 3, 3], bias_shape: [40], padding: [1, 0], dtypes: [float16], label: dense-halo-planes, devices: [cuda]}
    - {input_shape: [2, 40, 19, 35], weight_shape: [72, 40, 2, 3], bias_shape: [72], padding: [2, 1], dilation: [2, 1], dtypes: [bfloat16], label: dense-halo-pixels, memory_format: channels_last, devices: [cuda]}
    - {input_shape: [2, 51, 13, 11], weight_shape: [21, 17, 5, 3], bias_shape: [21], stride: [2, 1], padding: [1, 2], dilation: [1, 2], groups: 3, dtypes: [float16], label: dense-single-elements, devices: [cuda]}
    - {input_shape: [19, 3, 37, 41], weight_shape: [40, 3, 5, 4], bias_shape: [40], stride: 2, padding: [2, 1], dtypes: [float16], label: dense-folded, memory_format: channels_last, devices: [cuda]}
    # Wide accesses with narrow ones at their ends, several strips, and partial sums from several blocks.
    - {input_shape: [9, 3, 37, 72], weight_shape: [6, 1, 3, 3], padding: 1, groups: 3, dtypes: [float16], direction: both, devices: [cuda], label: depthwise-wide}
    # Rows of the input and the output that are aligned differently.
    - {input_shape: [2, 5, 19, 24], weight_shape: [10, 1, 3, 3], bias_shape: [10], groups: 5, dtypes: [bfloat16], direction: both, requires_grad: [input, weight], devices: [cuda], label: depthwise-unpadded}
    # Single elements, and a stride longer than the kernel.
    - {input_shape: [3, 7, 17, 13], weight_shape: [21, 1, 2, 5], stride: [3, 2], padding: [4, 1], dilation: [1, 2], groups: 7, dtypes: [float16], direction: both, devices: [cuda], label: depthwise-odd}
    - {input_shape: [3, 40, 21, 15], weight_shape: [40, 1, 3, 3], bias_shape: [40], stride: 2, padding: 1, groups: 40, memory_format: channels_last, dtypes: [float16], direction: both, requires_grad: [input, weight], devices: [cuda], label: depthwise-strided}
    # A last group of channels that is not full.
    - {input_shape: [2, 67, 9, 11], weight_shape: [67, 1, 7, 7], padding: 3, groups: 67, memory_format: channels_last, dtypes: [float32], direction: both, devices: [cuda], label: depthwise-7x7}
    # A multiplier that threads share, and that is too large for the window of the input's gradient.
    - {input_shape: [2, 3, 10, 9], weight_shape: [108, 1, 3, 3], bias_shape: [108], padding: 2, dilation: 2, groups: 3, memory_format: channels_last, dtypes: [bfloat16], direction: both, requires_grad: [input, weight], devices: [cuda], label: depthwise-multiplier}
    # Too large for any window.
    - {input_shape: [5, 2, 33, 35], weight_shape: [2, 1, 31, 31], stride: [1, 2], padding: 15, groups: 2, dtypes: [float32], direction: both, devices: [cuda], label: depthwise-31x31}

conv2d_input_gradient:
  workloads:
    - {grad_out_shape: [3, 11, 7, 6], weight_shape: [11, 7, 3, 3], input_size: [3, 7, 14, 17], stride: [2, 3], padding: 1, dtypes: [bfloat16]}
    - {grad_out_shape: [2, 6, 11, 17], weight_shape: [6, 1, 5, 3], input_size: [2, 3, 13, 19], padding: 1, dilation: [1, 2], groups: 3}
    - {grad_out_shape: [3, 24, 22, 22], weight_shape: [24, 19, 3, 2], input_size: [3, 19, 18, 23], padding: [3, 0], dtypes: [bfloat16], label: dense-halo-odd-rows, devices: [cuda]}
    - {grad_out_shape: [2, 72, 9, 4], weight_shape: [72, 12, 3, 4], input_size: [2, 24, 17, 14], stride: [2, 4], padding: [1, 3], dilation: [1, 2], groups: 2, dtypes: [float32], label: dense-phases-tf32, memory_format: channels_last, devices: [cuda]}
    - {grad_out_shape: [9, 88, 10, 12], weight_shape: [88, 72, 3, 3], input_size: [9, 72, 19, 24], stride: 2, padding: 1, dtypes: [bfloat16], label: dense-im2col-phases, memory_format: channels_last, devices: [cuda]}

conv2d_weight_gradient:
  workloads:
    - {grad_out_shape: [5, 9, 10, 7], input_shape: [5, 13, 21, 15], weight_size: [9, 13, 3, 2], stride: 2, dtypes: [float16], memory_format: channels_last}
    - {grad_out_shape: [3, 40, 11, 12], input_shape: [3, 40, 11, 12], weight_size: [40, 1, 3, 3], padding: 2, dilation: 2, groups: 40, memory_format: channels_last, devices: [cuda]}
    - {grad_out_shape: [5, 70, 22, 36], input_shape: [5, 19, 22, 38], weight_size: [70, 19, 3, 3], padding: [1, 0], dtypes: [float16], label: dense-halo-planes, devices: [cuda]}
    - {grad_out_shape: [3, 24, 13, 36], input_shape: [3, 40, 13, 35], weight_size: [24, 40, 3, 2], padding: [2, 1], dilation: [2, 1], dtypes: [bfloat16], label: dense-halo-pixels, memory_format: channels_last, devices: [cuda]}
    - {grad_out_shape: [7, 10, 16, 15], input_shape: [7, 6, 31, 29], weight_size: [10, 3, 3, 3], stride: [2, 2], padding: [1, 1], groups: 2, dtypes: [float32], label: dense-exact-splits, conv_tf32: false, devices: [cuda]}

# Rows and channels that end inside a tile.
conv2d_batch_norm:
  workloads:
    - {input_shape: [19, 3, 37, 41], weight_shape: [40, 3, 5, 5], stride: 2, padding: 2, dtypes: [float16], memory_format: channels_last, devices: [cuda]}

conv2d_batch_norm_relu:
  workloads:
    - {input_shape: [9, 40, 19, 23], weight_shape: [72, 40, 3, 3], bias_shape: [72], padding: 1, residual: true, dtypes: [bfloat16], memory_format: channels_last, devices: [cuda]}
    - {input_shape: [3, 6, 5, 7], weight_shape: [10, 3, 3, 2], bias_shape: [10], stride: [2, 1], padding: 1, groups: 2, training: true, residual: true, dtypes: [bfloat16], memory_format: channels_last, devices: [cpu]}

conv2d_batch_norm_activation:
  workloads:
    - {input_shape: [21, 24, 13, 11], weight_shape: [328, 24, 1, 1], activation: hardswish, dtypes: [float32], memory_format: channels_last, devices: [cuda]}
