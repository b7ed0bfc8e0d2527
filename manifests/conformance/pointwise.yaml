# Awkward sizes for the conformance test. The unary ops share their templates, so each has one small row.
abs: &unary
  workloads:
    - {input_shape: [7, 151], dtypes: [float32]}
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
rsqrt: *unary
sin: *unary
sinh: *unary
sqrt: *unary
tan: *unary
tanh: *unary
trunc: *unary

round:
  workloads:
    - {input_shape: [3, 5, 7, 11], dtypes: [float16], decimals: 1, memory_format: channels_last}

sigmoid:
  workloads:
    - {input_shape: [41, 1031], dtypes: [bfloat16]}
    - {input_shape: [1201, 4099], dtypes: [float16], devices: [cuda]}
    - {input_shape: [1201, 4099], dtypes: [float16], devices: [cuda], varies: true}

unary_backward:
  workloads:
    - {grad_out_shape: [9, 130], saved_shape: [9, 130], saved_strides: [1, 9], function: lgamma}

add:
  workloads:
    - {input_shape: [6, 9, 56], other_shape: [9, 1], dtypes: [float16], other_dtype: float32}
    - {input_shape: [5, 1, 64], other_shape: [33, 64], dtypes: [int32], input_align: 4}
    - {input_shape: [6, 9, 52], other_shape: [52], dtypes: [float16], devices: [cuda], varies: true}

add_scalar:
  workloads:
    - {input_shape: [1031], dtypes: [bfloat16], input_strides: [3]}

mul_scalar:
  workloads:
    - {input_shape: [], dtypes: [float32]}

sum_to_shape:
  workloads:
    - {input_shape: [9, 7, 200], shape: [7, 1], dtypes: [float16]}
    - {input_shape: [701, 136], shape: [136], dtypes: [float32]}
    - {input_shape: [7, 101, 136], shape: [136], dtypes: [bfloat16], varies: true}

silu: *unary
gelu: *unary

silu_and_mul:
  workloads:
    - {input_shape: [9, 262], dtypes: [bfloat16]}

gelu_and_mul:
  workloads:
    - {input_shape: [7, 151], other_shape: [7, 151], approximate: tanh, dtypes: [float16]}

activation_backward:
  workloads:
    - {grad_out_shape: [9, 130], input_shape: [9, 130], other_shape: [9, 130], function: gelu_tanh}
