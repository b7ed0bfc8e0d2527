# Awkward sizes for the conformance test. Rows with no `training` stand for both modes.
batch_norm:
  workloads:
    - {x_shape: [3, 5, 7, 11], dtypes: [float16]}
    - {x_shape: [37, 70], dtypes: [float32]}
    - {x_shape: [6, 9, 3], dtypes: [bfloat16], weight_shape: null, bias_dtype: bfloat16}
    - {x_shape: [2, 3, 4, 5, 6], training: true, running_mean_shape: null, running_var_shape: null, bias_shape: null}
    - {x_shape: [9, 6, 52, 100], dtypes: [float16, float32], devices: [cuda]}
    - {x_shape: [70, 301, 14, 14], dtypes: [float16], training: true, devices: [cuda]}
    - {x_shape: [301, 20, 7, 7], dtypes: [bfloat16], devices: [cuda]}
    - {x_shape: [20011, 24], dtypes: [float16, float32], training: true, devices: [cuda]}
    - {x_shape: [5, 3, 70001], dtypes: [float32], training: true, devices: [cuda]}
    - {x_shape: [2, 1], dtypes: [float16], training: true, devices: [cuda]}
    - {x_shape: [33, 72, 27, 29], dtypes: [bfloat16], memory_format: channels_last, devices: [cuda]}
    - {x_shape: [11, 5, 3, 4], dtypes: [float16], training: true, varies: true}
    - {x_shape: [9, 6, 52, 100], dtypes: [float16], devices: [cuda], varies: true}
    - {x_shape: [33, 72, 27, 29], dtypes: [bfloat16], memory_format: channels_last, devices: [cuda], varies: true}

batch_norm_backward:
  workloads:
    - {x_shape: [3, 5, 7, 11], dtypes: [float16]}
    - {x_shape: [37, 70], dtypes: [float32], weight_shape: null, training: true}
    - {x_shape: [9, 6, 52, 100], dtypes: [bfloat16], devices: [cuda]}
    - {x_shape: [70, 301, 14, 14], dtypes: [float16], training: true, devices: [cuda]}
    - {x_shape: [301, 20, 7, 7], dtypes: [bfloat16], devices: [cuda]}
    - {x_shape: [20011, 24], dtypes: [float16], training: true, devices: [cuda]}
    - {x_shape: [70, 301, 14, 14], dtypes: [float32], training: true, devices: [cuda], varies: true}
    - {x_shape: [20011, 24], dtypes: [float16], training: true, devices: [cuda], varies: true}

batch_norm_relu:
  workloads:
    - {x_shape: [3, 5, 7, 11], dtypes: [bfloat16], training: true, residual: true, memory_format: channels_last}
    - {x_shape: [6, 9, 20], dtypes: [float32], training: false}
    - {x_shape: [9, 6, 52, 100], dtypes: [float16], residual: true, devices: [cuda]}
    - {x_shape: [33, 72, 27, 29], dtypes: [float16], training: true, residual: true, memory_format: channels_last, devices: [cuda]}

batch_norm_relu_backward:
  workloads:
    - {x_shape: [3, 5, 7, 11], dtypes: [float32], training: true, residual: true, memory_format: channels_last}
    - {x_shape: [6, 9, 20], dtypes: [float16], training: false, bias_shape: null}
    - {x_shape: [9, 6, 52, 100], dtypes: [bfloat16], training: true, residual: true, devices: [cuda]}
    - {x_shape: [70, 301, 14, 14], dtypes: [float16], training: true, devices: [cuda]}
    - {x_shape: [33, 72, 27, 29], dtypes: [bfloat16], training: true, memory_format: channels_last, devices: [cuda]}

batch_norm_activation:
  workloads:
    - {x_shape: [3, 5, 7, 11], dtypes: [float16], training: true, activation: silu, residual: true}
    - {x_shape: [9, 6, 52, 100], dtypes: [float16], activation: gelu, residual: true, devices: [cuda]}
    - {x_shape: [301, 20, 7, 7], dtypes: [float32], activation: hardswish, devices: [cuda]}
    - {x_shape: [33, 72, 27, 29], dtypes: [bfloat16], activation: relu6, memory_format: channels_last, devices: [cuda]}

batch_norm_activation_backward:
  workloads:
    - {x_shape: [3, 5, 7, 11], dtypes: [bfloat16], training: true, activation: hardswish, memory_format: channels_last}
    - {x_shape: [9, 6, 52, 100], dtypes: [bfloat16], training: true, activation: gelu_tanh, residual: true, devices: [cuda]}
    - {x_shape: [70, 301, 14, 14], dtypes: [float16], training: false, activation: clamp6, bias_shape: null, devices: [cuda]}
    - {x_shape: [33, 72, 27, 29], dtypes: [float32], training: true, activation: silu, memory_format: channels_last, devices: [cuda]}
