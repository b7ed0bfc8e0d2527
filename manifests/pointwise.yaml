# yaml-language-server: $schema=../manifest.schema.json
# Tags: `speed` is the set for a GPU, and `cpu` the one for a CPU.
imports: [../examples/fused_hardswish.py]

abs: &unary
  workloads:
    - {input_shape: [4096, 4096], dtypes: [float16, bfloat16, float32], devices: [cuda], tags: [speed]}
    - {input_shape: [1024, 1024], dtypes: [float32], tags: [cpu]}
    - {input_shape: [1, 4096], dtypes: [bfloat16]}
acos: *unary
asin: *unary
atan: *unary
ceil: *unary
cos: *unary
cosh: *unary
erf: *unary
erfc: *unary
exp: *unary
expm1: *unary
floor: *unary
hardswish: *unary
isnan: *unary
lgamma: *unary
log: *unary
log10: *unary
log1p: *unary
log2: *unary
neg: *unary
reciprocal: *unary
relu: *unary
round: *unary
rsqrt: *unary
sigmoid: *unary
sin: *unary
sinh: *unary
sqrt: *unary
tan: *unary
tanh: *unary
trunc: *unary

fused_hardswish:
  workloads:
    - {x_shape: [4096, 4096], dtypes: [float16, bfloat16, float32], direction: both, devices: [cuda], tags: [speed]}
    - {x_shape: [1024, 1024], dtypes: [float32], direction: both, tags: [cpu]}

add:
  workloads:
    - {input_shape: [1, 1, 1], other_shape: [1, 1, 1]}
    - {input_shape: [64, 64, K], other_shape: [64, 64, K], sweep: {K: [64, 128]}}
    - {input_shape: [M, N, K], other_shape: [M, N, K], sweep: {M: [8, 128], N: [32, 64], K: [256, 512]}}
    - {input_shape: [2048, 4096], other_shape: [2048, 4096], dtypes: [float16], devices: [cuda], tags: [speed]}
    - &bias {input_shape: [16, 256, 56, 56], other_shape: [256, 1, 1], direction: both, dtypes: [float32], devices: [cpu], tags: [cpu]}
    - {<<: *bias, dtypes: [float16], devices: [cuda], tags: [speed]}

silu:
  workloads:
    - {input_shape: [8192, 3072], dtypes: [bfloat16], direction: both, devices: [cuda], tags: [speed]}
    - {input_shape: [1024, 1024], dtypes: [float32], direction: both, tags: [cpu]}
gelu:
  workloads:
    - &exact {input_shape: [8192, 3072], dtypes: [bfloat16], direction: both, devices: [cuda], tags: [speed]}
    - {<<: *exact, approximate: tanh}
    - {input_shape: [1024, 1024], dtypes: [float32], direction: both, tags: [cpu]}

silu_and_mul:
  workloads:
    - &gated {input_shape: [8192, 5632], other_shape: [8192, 5632], dtypes: [bfloat16], direction: both, devices: [cuda], tags: [speed]}
    - {input_shape: [1024, 1024], other_shape: [1024, 1024], dtypes: [float32], direction: both, tags: [cpu]}
gelu_and_mul:
  workloads:
    - {<<: *gated, approximate: tanh}
