# The batch-norm shapes of ResNet-50 at batch 128, under bf16 autocast.
batch_norm:
  workloads:
    - {x_shape: [128, 64, 112, 112], dtypes: [bfloat16], training: true}
    - {x_shape: [128, 64, 56, 56], dtypes: [bfloat16], training: true}
    - {x_shape: [128, 256, 56, 56], dtypes: [bfloat16], training: true}
    - {x_shape: [128, 128, 56, 56], dtypes: [bfloat16], training: true}
    - {x_shape: [128, 128, 28, 28], dtypes: [bfloat16], training: true}
    - {x_shape: [128, 512, 28, 28], dtypes: [bfloat16], training: true}
    - {x_shape: [128, 256, 28, 28], dtypes: [bfloat16], training: true}
    - {x_shape: [128, 256, 14, 14], dtypes: [bfloat16], training: true}
    - {x_shape: [128, 1024, 14, 14], dtypes: [bfloat16], training: true}
    - {x_shape: [128, 512, 14, 14], dtypes: [bfloat16], training: true}
    - {x_shape: [128, 512, 7, 7], dtypes: [bfloat16], training: true}
    - {x_shape: [128, 2048, 7, 7], dtypes: [bfloat16], training: true}
