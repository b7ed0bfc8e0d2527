imports: [templates/attention.py]
plain_attention:
  workloads:
    - {q_shape: [8, 12, 1024, 64], k_shape: [8, 12, 1024, 64], v_shape: [8, 12, 1024, 64], dtypes: [bfloat16]}
