# yaml-language-server: $schema=../manifest.schema.json
# Batch norms with an activation, at shapes of MobileNetV2, MobileNetV3 and EfficientNet-B0: batch 64, under bf16 autocast.
batch_norm_activation:
  workloads:
    - &layer
      x_shape: [64, CHW]
      sweep:
        CHW: [[96, 112, 112], [144, 56, 56], [192, 28, 28], [384, 14, 14], [960, 7, 7]]
      activation: relu6
      dtypes: [bfloat16]
      memory_format: channels_last
      training: true
      direction: both
      devices: [cuda]
    - {<<: *layer, activation: hardswish, sweep: {CHW: [[16, 112, 112], [240, 28, 28], [672, 14, 14], [960, 7, 7]]}}
    - {<<: *layer, activation: silu, sweep: {CHW: [[96, 112, 112], [144, 56, 56], [240, 28, 28], [672, 14, 14], [1152, 7, 7]]}}
