# Awkward sizes for the conformance test. On a CPU, the drawn calls check the ops whose rows here are for CUDA.
embedding:
  workloads:
    - {input_shape: [5, 7], weight_shape: [41, 19], dtypes: [bfloat16], input_dtype: int32}
    - {input_shape: [1003], weight_shape: [301, 520], dtypes: [float16], devices: [cuda]}

embedding_bag:
  workloads:
    - {input_shape: [203], weight_shape: [41, 24], offsets_shape: [17], mode: max, padding_idx: 1, dtypes: [float16]}
    - {input_shape: [37, 11], weight_shape: [301, 132], mode: sum, per_sample_weights_shape: [37, 11], devices: [cuda]}
    - {input_shape: [2003], weight_shape: [301, 3], offsets_shape: [70], include_last_offset: true, input_dtype: int32, dtypes: [bfloat16], devices: [cuda]}

qat_embedding:
  workloads:
    - {input_shape: [35], weight_shape: [41, 70], scale_shape: [41], zero_point_shape: [41], quant_max: 15, devices: [cuda]}

qat_embedding_bag:
  workloads:
    - {input_shape: [203], weight_shape: [41, 200], offsets_shape: [17], include_last_offset: true}

embedding_backward:
  workloads:
    - {grad_out_shape: [2503, 20], input_shape: [2503], num_weights: 41, padding_idx: 3, scale_grad_by_freq: true, dtypes: [float16]}
    - {grad_out_shape: [203, 20], input_shape: [203], num_weights: 11, padding_idx: 3, scale_grad_by_freq: true, dtypes: [float16], devices: [cuda]}

embedding_bag_backward:
  workloads:
    - {grad_out_shape: [17, 300], input_shape: [101], num_weights: 41, input_dtype: int32, devices: [cuda]}
    - {grad_out_shape: [17, 19], input_shape: [1203], num_weights: 41, mode: max, input_dtype: int32}
    - {grad_out_shape: [301, 136], input_shape: [9001], num_weights: 2003, padding_idx: 0, dtypes: [bfloat16], devices: [cuda]}

embedding_bag_sparse_backward:
  workloads:
    - {grad_out_shape: [17, 70], input_shape: [203], num_weights: 41, padding_idx: -1, dtypes: [bfloat16], devices: [cuda]}

embedding_bag_sample_weights_backward:
  workloads:
    - {grad_out_shape: [17, 150], input_shape: [17, 5], weight_shape: [41, 150], padding_idx: 2, quant_max: 255}

qat_embedding_backward:
  workloads:
    - {grad_shape: [41, 70], input_shape: [35], weight_shape: [41, 70], scale_shape: [41], zero_point_shape: [41]}
