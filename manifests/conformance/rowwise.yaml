# Awkward sizes for the conformance test. The ops share their templates.
layer_norm:
  workloads:
    - {input_shape: [3, 37, 100], weight_dtype: float32, bias_dtype: float32, out_dtype: float32, dtypes: [bfloat16]}
    - {input_shape: [5, 70001], dtypes: [float16], devices: [cuda]}
rms_norm:
  workloads:
    - {input_shape: [301, 5, 24], normalized_shape: [5, 24], weight_offset: 1.0, dtypes: [float16], devices: [cuda], varies: true}
add_layer_norm:
  workloads:
    - {input_shape: [301, 776], input_dtype: bfloat16, dtypes: [float32], devices: [cuda]}
add_rms_norm:
  workloads:
    - {input_shape: [53, 2056], round_first: true, dtypes: [bfloat16], devices: [cuda], varies: true}
layer_norm_backward:
  workloads:
    - {input_shape: [1301, 100], grad_sum_shape: [1301, 100], copy_dtype: bfloat16, varies: true}
    - {input_shape: [301, 9001], dtypes: [float16], devices: [cuda]}
rms_norm_backward:
  workloads:
    - {input_shape: [1301, 2056], dtypes: [bfloat16], devices: [cuda]}
softmax:
  workloads:
    - {input_shape: [3, 37, 301], devices: [cuda]}
    - {input_shape: [7, 50257], dtypes: [bfloat16], devices: [cuda]}
log_softmax:
  workloads:
    - {input_shape: [3, 21, 37], dim: 1, dtypes: [float16], devices: [cuda], varies: true}
softmax_backward:
  workloads:
    - {out_shape: [7, 50257], dtypes: [bfloat16], devices: [cuda]}
log_softmax_backward:
  workloads:
    - {out_shape: [301, 37], input_dtype: float16, devices: [cuda]}
cross_entropy:
  workloads:
    - {input_shape: [37, 1001], weight_shape: [1001], label_smoothing: 0.1, varies: true}
    - {input_shape: [37, 30522], out_dtype: float32, dtypes: [bfloat16], devices: [cuda]}
    - {input_shape: [3, 21, 5, 37], reduction: none, devices: [cuda]}
cross_entropy_backward:
  workloads:
    - {input_shape: [37, 30522], dtypes: [bfloat16], devices: [cuda]}
    - {input_shape: [37, 1001], target_shape: [37, 1001], weight_shape: [1001], reduction: none, devices: [cuda]}
