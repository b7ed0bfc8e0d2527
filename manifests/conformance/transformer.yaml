# Awkward sizes for the conformance test.
rotary_embedding:
  workloads:
    - {input_shape: [3, 5, 7, 48], input_strides: [1680, 48, 240, 1], cos_shape: [7, 48], dtypes: [bfloat16]}
    - {input_shape: [3, 9, 5, 32], cos_shape: [9, 1, 32], dtypes: [float16], cos_dtype: float32, varies: true}

rotary_embedding_backward:
  workloads:
    - {input_shape: [11, 3, 6], input_strides: [40, 10, 1], cos_shape: [11, 1, 6], interleaved: true, dtypes: [float32]}
