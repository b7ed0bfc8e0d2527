imports: [stored_op.py]
tuning: {trials: 8, seed: 3, sampler: model, early_stop: false, warm_start: true, timeout: 30, build_timeout: 300}
stored_shift:
  space: {block: [8, 16, 48]}
  workloads:
    - {x_shape: [64], amount: 2.0, dtypes: [float32], devices: [cpu], label: plain, tags: [old], calls: 3}
    - {x_shape: [N, 4, 4, 4], sweep: {N: [2]}, negated: true, memory_format: channels_last, x_align: 4}
batch_norm:
  workloads:
    - {x_shape: [4, 8, 16], training: true, weight_shape: null, direction: both, requires_grad: [input]}
