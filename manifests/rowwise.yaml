# yaml-language-server: $schema=../manifest.schema.json
# Tags: `speed` is the set that is benchmarked, and `widths` has the widths of common models.
layer_norm:
  workloads:
    - &speed {input_shape: [8192, 4096], dtypes: [bfloat16], direction: both, devices: [cuda], tags: [speed]}
    - {<<: *speed, input_shape: [25216, 768]}
    - {<<: *speed, input_shape: [200704, 96]}
    - &widths {<<: *speed, input_shape: [8192, width], sweep: {width: [384, 768, 1024, 1280]}, varies: true, tags: [widths]}
    - {<<: *widths, dtypes: [float32]}
    - &cpu {input_shape: [4096, width], sweep: {width: [96, 768, 4096]}, devices: [cpu], tags: [cpu]}

# Under autocast, a float32 stream takes a bfloat16 branch, and its norm feeds a bfloat16 layer.
add_layer_norm:
  workloads:
    - {<<: *widths, sweep: {width: [768, 1024]}, dtypes: [float32], residual_dtype: bfloat16, out_dtype: bfloat16}

rms_norm:
  workloads:
    - *speed
    - &llama {<<: *widths, sweep: {width: [128, 2048, 3584, 4096, 5120, 8192]}}

add_rms_norm:
  workloads:
    - {<<: *llama, sweep: {width: [2048, 4096]}}

softmax:
  workloads:
    - *speed
    - {<<: *speed, input_shape: [2048, 131072]}
    - *cpu

cross_entropy:
  workloads:
    - {<<: *speed, input_shape: [8192, 32000]}
    - {<<: *widths, input_shape: [4096, width], sweep: {width: [32000, 50257, 128256, 151936]}, out_dtype: float32}
