imports: [templates/norm.py]
plain_norm:
  workloads:
    - {x_shape: [8192, 4096], weight_shape: [4096], dtypes: [bfloat16]}
