# Awkward sizes for the conformance test. The ops share their CPU template, so only one of each kind is tuned there.
fake_quantize_per_tensor_affine:
  workloads:
    - {input_shape: [3, 5, 70, 11], dtypes: [float16], quant_min: -8, quant_max: 7}
    - {input_shape: [4099, 516], devices: [cuda]}

fake_quantize_per_tensor_affine_tensor_qparams:
  workloads:
    - {input_shape: [37, 70], dtypes: [bfloat16], scale_shape: [], zero_point_shape: [], devices: [cuda]}

fake_quantize_per_channel_affine:
  workloads:
    - {input_shape: [6, 9, 301], quant_min: -128, quant_max: 127, zero_point_dtype: float32}
    - {input_shape: [33, 72, 27, 29], dtypes: [bfloat16], memory_format: channels_last, devices: [cuda]}

fake_quantize_backward:
  workloads:
    - {grad_out_shape: [3, 5, 70, 11], memory_format: channels_last, order: [0, 2, 3, 1]}
    - {grad_out_shape: [4099, 520], dtypes: [float16], devices: [cuda]}

fake_quantize_learnable_per_tensor_affine:
  workloads:
    - {input_shape: [2051], quant_max: 15, devices: [cuda]}

fake_quantize_learnable_per_channel_affine:
  workloads:
    - {input_shape: [70, 37], dtypes: [bfloat16], axis: 0, quant_min: -8, quant_max: 7, devices: [cuda]}

fake_quantize_learnable_per_tensor_affine_backward:
  workloads:
    - {input_shape: [301, 52], dtypes: [float16], quant_min: -128, quant_max: 127, devices: [cuda]}

fake_quantize_learnable_per_channel_affine_backward:
  workloads:
    - {input_shape: [3, 5, 70, 11], memory_format: channels_last, quant_min: -8, quant_max: 7}
    - {input_shape: [9, 6, 52, 100], devices: [cuda]}
    - {input_shape: [301, 24, 7, 7], dtypes: [bfloat16], devices: [cuda]}
