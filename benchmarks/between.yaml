# For untuned.py: shapes that lie between those of manifests/resnet50_batch_norm.yaml.
batch_norm:
  workloads:
    - {x_shape: [96, 64, 80, 80], <<: &bf16 {dtypes: [bfloat16], training: true}}
    - {x_shape: [100, 192, 56, 56], <<: *bf16}
    - {x_shape: [112, 192, 40, 40], <<: *bf16}
    - {x_shape: [96, 384, 28, 28], <<: *bf16}
    - {x_shape: [150, 768, 14, 14], <<: *bf16}
    - {x_shape: [96, 1024, 7, 7], <<: *bf16}
