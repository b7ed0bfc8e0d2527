# yaml-language-server: $schema=../manifest.schema.json
# The convolutions of ResNet-50 with their batch norms, at batch 128, in channels-last, under bf16 autocast. Each row is in
# training and in inference. `patch` weighs these against the separate ops, so those need winners too.
conv2d_batch_norm_relu:
  workloads:
    - &layer
      input_shape: [128, 64, 56, 56]
      weight_shape: [64, 64, 1, 1]
      dtypes: [bfloat16]
      memory_format: channels_last
      devices: [cuda]
    - {<<: *layer, input_shape: [128, 3, 224, 224], weight_shape: [64, 3, 7, 7], stride: 2, padding: 3}
    - {<<: *layer, input_shape: [128, 256, 56, 56], weight_shape: [64, 256, 1, 1], calls: 2}
    - {<<: *layer, input_shape: [128, 64, 56, 56], weight_shape: [64, 64, 3, 3], padding: 1, calls: 3}
    - {<<: *layer, input_shape: [128, 64, 56, 56], weight_shape: [256, 64, 1, 1], residual: true, calls: 3}
    - {<<: *layer, input_shape: [128, 256, 56, 56], weight_shape: [128, 256, 1, 1]}
    - {<<: *layer, input_shape: [128, 128, 56, 56], weight_shape: [128, 128, 3, 3], stride: 2, padding: 1}
    - {<<: *layer, input_shape: [128, 512, 28, 28], weight_shape: [128, 512, 1, 1], calls: 3}
    - {<<: *layer, input_shape: [128, 128, 28, 28], weight_shape: [128, 128, 3, 3], padding: 1, calls: 3}
    - {<<: *layer, input_shape: [128, 128, 28, 28], weight_shape: [512, 128, 1, 1], residual: true, calls: 4}
    - {<<: *layer, input_shape: [128, 512, 28, 28], weight_shape: [256, 512, 1, 1]}
    - {<<: *layer, input_shape: [128, 256, 28, 28], weight_shape: [256, 256, 3, 3], stride: 2, padding: 1}
    - {<<: *layer, input_shape: [128, 1024, 14, 14], weight_shape: [256, 1024, 1, 1], calls: 5}
    - {<<: *layer, input_shape: [128, 256, 14, 14], weight_shape: [256, 256, 3, 3], padding: 1, calls: 5}
    - {<<: *layer, input_shape: [128, 256, 14, 14], weight_shape: [1024, 256, 1, 1], residual: true, calls: 6}
    - {<<: *layer, input_shape: [128, 1024, 14, 14], weight_shape: [512, 1024, 1, 1]}
    - {<<: *layer, input_shape: [128, 512, 14, 14], weight_shape: [512, 512, 3, 3], stride: 2, padding: 1}
    - {<<: *layer, input_shape: [128, 2048, 7, 7], weight_shape: [512, 2048, 1, 1], calls: 2}
    - {<<: *layer, input_shape: [128, 512, 7, 7], weight_shape: [512, 512, 3, 3], padding: 1, calls: 2}
    - {<<: *layer, input_shape: [128, 512, 7, 7], weight_shape: [2048, 512, 1, 1], residual: true, calls: 3}

# The shortcuts.
conv2d_batch_norm:
  workloads:
    - {<<: *layer, input_shape: [128, 64, 56, 56], weight_shape: [256, 64, 1, 1]}
    - {<<: *layer, input_shape: [128, 256, 56, 56], weight_shape: [512, 256, 1, 1], stride: 2}
    - {<<: *layer, input_shape: [128, 512, 28, 28], weight_shape: [1024, 512, 1, 1], stride: 2}
    - {<<: *layer, input_shape: [128, 1024, 14, 14], weight_shape: [2048, 1024, 1, 1], stride: 2}
