# yaml-language-server: $schema=../manifest.schema.json
# Tags: `speed` is the large embedding-bag set, `small` the tables of PyTorch's operator_benchmark, and `more` the rest.
# The number of indices is given to a kernel at run time, so the winner of a row also serves the sizes around it.
embedding_bag:
  workloads:
    - &large
      input_shape: [8192, 32]
      weight_shape: [1000000, 128]
      mode: sum
      direction: both
      label: uniform
      tags: [speed]
    - &skewed {<<: *large, input_shape: [262144], offsets_shape: [8192], inputs: skewed, label: skewed-ragged}
    - {<<: *large, dtypes: [float16], devices: [cuda]}
    - {<<: *large, weight_shape: [1000000, 64], label: dim64}

    - {<<: *skewed, deterministic: true, direction: backward, label: deterministic, devices: [cuda], tags: [more]}
    - {<<: *large, sparse: true, direction: backward, label: sparse, tags: [more]}

    - &small
      input_shape: [64]
      weight_shape: [rows, 64]
      offsets_shape: [1]
      mode: sum
      sweep: {rows: [10, 120, 1000, 2300], sparse: [false, true]}
      direction: both
      tags: [small]

qat_embedding_bag:
  workloads:
    - {<<: *large, direction: forward}
    - {<<: *small, direction: forward}

embedding:
  workloads:
    - {input_shape: [8192, 32], weight_shape: [1000000, 128], direction: both, label: uniform, tags: [more]}
    - &small_lookups
      input_shape: [64]
      weight_shape: [rows, 64]
      sweep: {rows: [10, 120, 1000, 2300], sparse: [false, true]}
      direction: both
      tags: [small]

qat_embedding:
  workloads:
    - {<<: *small_lookups, direction: forward}

# A QAT layer's backward pass is that of the plain layer, and then this.
qat_embedding_backward:
  workloads:
    - {grad_shape: [1000000, 128], input_shape: [262144], weight_shape: [1000000, 128], label: uniform, tags: [more]}
    - &small_clipping
      grad_shape: [rows, 64]
      input_shape: [64]
      weight_shape: [rows, 64]
      sweep: {rows: [10, 120, 1000, 2300]}
      tags: [small]
    - {<<: *small_clipping, grad_shape: [64, 64], sparse: true}
