# yaml-language-server: $schema=../manifest.schema.json
# The linear layers of language and vision models: `m` rows, `k` reduced and `n` columns.
linear:
  workloads:
    - &layer {k: 4096, n: 4096, sweep: {m: [16, 512, 8192]}, dtypes: [bfloat16], direction: both, devices: [cuda]}
    - {<<: *layer, n: 14336}
    - {<<: *layer, k: 14336}
    - &single {m: 12608, k: 768, n: 3072, dtypes: [bfloat16], direction: both, devices: [cuda]}
    - {<<: *single, k: 3072, n: 768}
    - {<<: *single, m: 100352, k: 96, n: 384}
    - {<<: *single, m: 8192, k: 2048, n: 32000}

linear_activation:
  workloads:
    - &gelu {m: 12608, k: 768, n: 3072, bias_shape: [3072], activation: gelu, dtypes: [bfloat16], devices: [cuda]}
    - {<<: *gelu, m: 100352, k: 96, n: 384, bias_shape: [384]}
    - {<<: *gelu, m: 8192, k: 4096, n: 14336, bias_shape: [14336]}

linear_glu:
  workloads:
    - {k: 4096, n: 14336, sweep: {m: [16, 512, 8192]}, dtypes: [bfloat16], devices: [cuda]}
    - {m: 8192, k: 2048, n: 5632, dtypes: [bfloat16], devices: [cuda]}
