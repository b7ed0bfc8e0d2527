tuning: {trials: 32, seed: 0}

batch_norm:
  workloads:
    - {x_shape: [8, 64, 32, 32], dtypes: [float16, float32], training: true, label: resnet50-stage1, tags: [short]}

batch_norm_backward:
  workloads:
    - {x_shape: [8, 64, 32, 32], dtypes: [float16, float32], training: true, label: resnet50-stage1, tags: [short]}
