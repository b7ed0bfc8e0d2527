# yaml-language-server: $schema=../manifest.schema.json
# Tags: `speed`, `channels-last` and `inference` are the sets behind docs/performance.md, and `cpu` is its CPU training row.
batch_norm:
  workloads:
    - &training
      x_shape: [32, 64]
      dtypes: [float16]
      training: true
      direction: both
      devices: [cuda]
      tags: [speed]
    - &images
      <<: *training
      sweep:
        x_shape:
          - [8, 64, 32, 32]
          - [4, 128, 32, 32]
          - [4, 256, 28, 28]
          - [128, 256, 14, 14]
          - [128, 512, 7, 7]
          - [128, 64, 112, 112]
          - [4, 128, 1024, 1024]
    - {<<: *images, memory_format: channels_last, tags: [channels-last]}

    - {x_shape: [5, 64, 112, 112], dtypes: [float32], training: true, devices: [cpu], tags: [cpu]}

    - x_shape: [N, CHW]
      sweep:
        N: [1, 5]
        CHW: [[64, 112, 112], [256, 14, 14], [128, 28, 28], [64, 56, 56], [512, 7, 7]]
      weight_shape: null
      bias_shape: null
      training: false
      tags: [inference]
    - {x_shape: [1, 256, 3136], training: false, tags: [inference]}
    - {x_shape: [N, C, 1], sweep: {N: [1, 128], C: [2048, 8192]}, training: false, tags: [inference]}
