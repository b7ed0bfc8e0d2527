# yaml-language-server: $schema=../manifest.schema.json
# Tags: `speed` is the largest shape at 8 bits, `4-bit` the same at 4, and `small` the other shapes at both.
fake_quantize_per_tensor_affine: &forward
  workloads:
    - &speed {input_shape: [1, 32, 1024, 1024], dtypes: [float32], quant_max: 255, tags: [speed]}
    - &4-bit {input_shape: [1, 32, 1024, 1024], dtypes: [float32], quant_max: 15, tags: [4-bit]}
    - &small
      dtypes: [float32]
      sweep:
        input_shape: [[1, 3, 512, 512], [16, 3, 256, 256]]
        quant_max: [15, 255]
      tags: [small]
fake_quantize_per_tensor_affine_tensor_qparams: *forward
fake_quantize_per_channel_affine: *forward

# The backward pass of all three, whatever the range.
fake_quantize_backward:
  workloads:
    - {grad_out_shape: [1, 32, 1024, 1024], dtypes: [float32], tags: [speed]}
    - {sweep: {grad_out_shape: [[1, 3, 512, 512], [16, 3, 256, 256]]}, dtypes: [float32], tags: [small]}

fake_quantize_learnable_per_tensor_affine: &both
  workloads:
    - {<<: *speed, direction: both}
    - {<<: *4-bit, direction: both}
    - {<<: *small, direction: both}
fake_quantize_learnable_per_channel_affine: *both
