imports: [glue.py]

matmul:
  workloads:
    - {a_shape: [1024, 2048], b_shape: [2048, 1024], dtypes: [float16]}

skinny_matmul:
  workloads:
    - {a_shape: [128, 8192], b_shape: [8192, 128], dtypes: [float16]}

gather:
  workloads:
    - {table_shape: [5000, 128], index_shape: [1001], index_dtype: int32}

transpose:
  workloads:
    - {x_shape: [500, 300]}
