imports: [templates/convolution.py]
plain_convolution:
  workloads:
    - {x_shape: [128, 14, 14, 256], w_shape: [3, 3, 256, 256], padding: 1, dtypes: [float16]}
