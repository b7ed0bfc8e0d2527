imports: [templates/gemm.py]
plain_gemm:
  workloads:
    - {a_shape: [4096, 4096], b_shape: [4096, 4096], dtypes: [float16]}
