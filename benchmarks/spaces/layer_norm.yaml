imports: [templates/norm.py]
plain_norm:
  workloads:
    - {x_shape: [25216, 768], weight_shape: [768], centred: true, dtypes: [float16]}
