# yaml-language-server: $schema=../manifest.schema.json
# Tags: `speed` is the largest shape at 8 bits, `4-bit` the same at 4, and `small` the other shapes at both.
fake_quantize_per_tensor_affine: &rows
  workloads:
    - &largest
      input_shape: [1, 32, 1024, 1024]
      dtypes: [float32]
      quant_max: 255
      direction: both
      tags: [speed]
    - {<<: *largest, quant_max: 15, tags: [4-bit]}
    - dtypes: [float32]
      direction: both
      sweep:
        input_shape: [[1, 3, 512, 512], [16, 3, 256, 256]]
        quant_max: [15, 255]
      tags: [small]
fake_quantize_per_tensor_affine_tensor_qparams: *rows
fake_quantize_per_channel_affine: *rows
fake_quantize_learnable_per_tensor_affine: *rows
fake_quantize_learnable_per_channel_affine: *rows
