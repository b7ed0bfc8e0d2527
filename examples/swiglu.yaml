imports: [swiglu.py]

swiglu:
  workloads:
    - {gate_shape: [512, 1024], up_shape: [512, 1024], dtypes: [float32], label: mlp}
