# yaml-language-server: $schema=../manifest.schema.json
# Queries and keys as (batch, heads, positions, size), with the heads of a token side by side in memory.
rotary_embedding:
  workloads:
    - &heads {input_shape: [4, 16, 2048, 128], input_strides: [4194304, 128, 2048, 1], cos_shape: [1, 1, 2048, 128],
        dtypes: [bfloat16], direction: both, devices: [cuda], tags: [speed]}
    - {<<: *heads, input_shape: [4, 4, 2048, 128], input_strides: [1048576, 128, 512, 1]}
    - {input_shape: [1, 512, 12, 64], cos_shape: [512, 1, 64], dtypes: [float32], direction: both, tags: [cpu]}
