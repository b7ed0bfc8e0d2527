imports: [templates/convolution.py]
plain_convolution:
  workloads:
    - {x_shape: [32, 56, 56, 128], w_shape: [3, 3, 128, 128], stride: 2, padding: 1, dtypes: [float16]}
