imports: [templates/attention.py]
plain_attention:
  workloads:
    - {q_shape: [2, 16, 2048, 128], k_shape: [2, 16, 2048, 128], v_shape: [2, 16, 2048, 128], causal: true, dtypes: [float16]}
