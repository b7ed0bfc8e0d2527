# Awkward sizes for the conformance test. The ops share their templates.
addmm:
  workloads:
    - {m: 15, k: 301, n: 150, trans_b: true, dtypes: [bfloat16]}
    - {m: 1501, k: 328, n: 2296, dtypes: [float16], devices: [cuda]}
    - {m: 2401, k: 328, n: 2296, dtypes: [float16], devices: [cuda], varies: true}

mm:
  workloads:
    - {m: 53, k: 131, n: 150, trans_a: true, devices: [cuda]}
    - {m: 53, k: 131, n: 150, trans_a: true, trans_b: false, varies: true}
    - {m: 264, k: 1301, n: 152, trans_a: true, trans_b: false, dtypes: [bfloat16], devices: [cuda], varies: true}

linear:
  workloads:
    - {input_shape: [3, 37, 203], weight_shape: [90, 203], bias_shape: [90], tf32: true, devices: [cuda]}
    - {input_shape: [3, 5, 203], weight_shape: [90, 203], bias_shape: [90], varies: true}
    - {input_shape: [3, 37, 2056], weight_shape: [90, 2056], tf32: true, devices: [cuda], varies: true}

linear_activation:
  workloads:
    - {input_shape: [3, 437, 200], weight_shape: [328, 200], bias_shape: [328], residual_shape: [3, 437, 328], dtypes: [float16], devices: [cuda], varies: true}
    - {m: 53, k: 131, n: 128, bias_shape: [128], residual_shape: [53, 128], residual_dtype: float32, saves: true, dtypes: [bfloat16]}

linear_glu:
  workloads:
    - {m: 301, k: 136, n: 200, saves: true, dtypes: [bfloat16], devices: [cuda]}

linear_glu_factors:
  workloads:
    - {m: 301, k: 136, n: 200, activation: gelu_tanh, dtypes: [float16], devices: [cuda]}
