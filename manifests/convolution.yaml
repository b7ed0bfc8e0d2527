# yaml-language-server: $schema=../manifest.schema.json
# Tags: `depthwise-main`, `depthwise-more`, `dense-main` and `dense-more` are the CUDA sets, and `cpu` is the CPU's.
conv2d:
  workloads:
    # The main case comes padded and with no bias, and as PyTorch's tensorexpr benchmark has it.
    - &main
      input_shape: [64, 32, 128, 128]
      weight_shape: [64, 32, 3, 3]
      dtypes: [float16]
      direction: both
      sweep: {memory_format: [contiguous, channels_last]}
      devices: [cuda]
      padding: 1
      label: dense-padded
      tags: [dense-main]
    - {<<: *main, padding: 0, bias_shape: [64], requires_grad: [input, weight], label: dense-bias}
    - {<<: *main, dtypes: [float32], tags: [dense-main-tf32]}
    - &depthwise-main
      <<: *main
      weight_shape: [64, 1, 3, 3]
      groups: 32
      dtypes: [float16, float32]
      label: depthwise-padded
      tags: [depthwise-main]
    - {<<: *depthwise-main, padding: 0, bias_shape: [64], label: depthwise-bias}

    - &dense
      input_shape: [2, 64, 56, 56]
      weight_shape: [64, 64, 3, 3]
      padding: 1
      dtypes: [float16]
      sweep: {memory_format: [contiguous, channels_last]}
      devices: [cuda]
      label: 3x3
      tags: [dense-more]
    - {<<: *dense, input_shape: [1, 3, 112, 112], weight_shape: [64, 3, 3, 3], stride: 2, label: stem}
    - {<<: *dense, input_shape: [1, 128, 56, 56], weight_shape: [256, 128, 5, 5], stride: 2, padding: 2, label: 5x5}
    - {<<: *dense, input_shape: [2, 512, 28, 28], weight_shape: [128, 512, 1, 1], padding: 0, label: 1x1}
    - {<<: *dense, input_shape: [1, 2048, 32, 32], weight_shape: [256, 2048, 3, 3], padding: 12, dilation: 12, label: dilated}
    - {<<: *dense, input_shape: [1, 128, 28, 28], weight_shape: [256, 4, 3, 3], groups: 32, label: grouped}

    - &depthwise
      <<: *dense
      input_shape: [64, 144, 56, 56]
      weight_shape: [144, 1, 3, 3]
      groups: 144
      direction: both
      label: depthwise-3x3
      tags: [depthwise-more]
    - {<<: *depthwise, input_shape: [64, 96, 112, 112], weight_shape: [96, 1, 3, 3], groups: 96, stride: 2, label: depthwise-strided}
    - {<<: *depthwise, input_shape: [64, 192, 28, 28], weight_shape: [192, 1, 7, 7], groups: 192, padding: 3, label: depthwise-7x7}

    - &cpu
      <<: *depthwise
      input_shape: [4, 144, 56, 56]
      dtypes: [float32]
      devices: [cpu]
      label: cpu-depthwise-3x3
      tags: [cpu]
    - {<<: *cpu, input_shape: [4, 96, 112, 112], weight_shape: [96, 1, 3, 3], groups: 96, stride: 2, label: cpu-depthwise-strided}
    - {<<: *cpu, input_shape: [4, 192, 28, 28], weight_shape: [192, 1, 7, 7], groups: 192, padding: 3, label: cpu-depthwise-7x7}
    - {<<: *cpu, input_shape: [2, 32, 128, 128], weight_shape: [64, 1, 3, 3], groups: 32, label: cpu-depthwise-padded}
    - {<<: *cpu, input_shape: [2, 64, 56, 56], weight_shape: [64, 64, 3, 3], groups: 1, label: cpu-3x3}
    - {<<: *cpu, input_shape: [2, 512, 28, 28], weight_shape: [128, 512, 1, 1], groups: 1, padding: 0, label: cpu-1x1}
    - {<<: *cpu, input_shape: [1, 128, 28, 28], weight_shape: [256, 4, 3, 3], groups: 32, label: cpu-grouped}
