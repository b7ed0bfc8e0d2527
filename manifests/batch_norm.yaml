# Tags: `speed`, `channels-last` and `inference` are the sets behind docs/performance.md, and `cpu` is its CPU training row.
batch_norm:
  workloads:
    - {x_shape: [32, 64], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [8, 64, 32, 32], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [4, 128, 32, 32], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [4, 256, 28, 28], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [128, 256, 14, 14], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [128, 512, 7, 7], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [128, 64, 112, 112], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [4, 128, 1024, 1024], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}

    - {x_shape: [8, 64, 32, 32], <<: &last {dtypes: [float16], training: true, memory_format: channels_last, devices: [cuda], tags: [channels-last]}}
    - {x_shape: [4, 128, 32, 32], <<: *last}
    - {x_shape: [4, 256, 28, 28], <<: *last}
    - {x_shape: [128, 256, 14, 14], <<: *last}
    - {x_shape: [128, 512, 7, 7], <<: *last}
    - {x_shape: [128, 64, 112, 112], <<: *last}
    - {x_shape: [4, 128, 1024, 1024], <<: *last}

    - {x_shape: [5, 64, 112, 112], dtypes: [float32], training: true, devices: [cpu], tags: [cpu]}

    - {x_shape: [1, 64, 112, 112], <<: &plain {training: false, weight_shape: null, bias_shape: null, tags: [inference]}}
    - {x_shape: [1, 256, 14, 14], <<: *plain}
    - {x_shape: [1, 128, 28, 28], <<: *plain}
    - {x_shape: [1, 64, 56, 56], <<: *plain}
    - {x_shape: [1, 512, 7, 7], <<: *plain}
    - {x_shape: [5, 64, 112, 112], <<: *plain}
    - {x_shape: [5, 256, 14, 14], <<: *plain}
    - {x_shape: [5, 128, 28, 28], <<: *plain}
    - {x_shape: [5, 64, 56, 56], <<: *plain}
    - {x_shape: [5, 512, 7, 7], <<: *plain}
    - {x_shape: [1, 256, 3136], training: false, tags: [inference]}
    - {x_shape: [1, 2048, 1], training: false, tags: [inference]}
    - {x_shape: [1, 8192, 1], training: false, tags: [inference]}
    - {x_shape: [128, 2048, 1], training: false, tags: [inference]}
    - {x_shape: [128, 8192, 1], training: false, tags: [inference]}

batch_norm_backward:
  workloads:
    - {x_shape: [32, 64], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [8, 64, 32, 32], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [4, 128, 32, 32], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [4, 256, 28, 28], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [128, 256, 14, 14], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [128, 512, 7, 7], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [128, 64, 112, 112], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}
    - {x_shape: [4, 128, 1024, 1024], dtypes: [float16], training: true, devices: [cuda], tags: [speed]}

    - {x_shape: [8, 64, 32, 32], <<: *last}
    - {x_shape: [4, 128, 32, 32], <<: *last}
    - {x_shape: [4, 256, 28, 28], <<: *last}
    - {x_shape: [128, 256, 14, 14], <<: *last}
    - {x_shape: [128, 512, 7, 7], <<: *last}
    - {x_shape: [128, 64, 112, 112], <<: *last}
    - {x_shape: [4, 128, 1024, 1024], <<: *last}
