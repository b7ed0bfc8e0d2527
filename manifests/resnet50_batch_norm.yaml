# yaml-language-server: $schema=../manifest.schema.json
# The batch-norm shapes of ResNet-50 at batch 128, under bf16 autocast.
batch_norm:
  workloads:
    - &layer {x_shape: [128, 64, 112, 112], dtypes: [bfloat16], training: true}
    - {<<: *layer, x_shape: [128, C, 56, 56], sweep: {C: [64, 256, 128]}}
    - {<<: *layer, x_shape: [128, C, 28, 28], sweep: {C: [128, 512, 256]}}
    - {<<: *layer, x_shape: [128, C, 14, 14], sweep: {C: [256, 1024, 512]}}
    - {<<: *layer, x_shape: [128, C, 7, 7], sweep: {C: [512, 2048]}}
