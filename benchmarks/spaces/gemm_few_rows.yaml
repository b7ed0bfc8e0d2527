imports: [templates/gemm.py]
plain_gemm:
  workloads:
    - {a_shape: [256, 7168], b_shape: [2304, 7168], dtypes: [bfloat16]}
