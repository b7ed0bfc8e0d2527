addmm:
  workloads:
    - {m: 3000, k: 512, n: 4096, dtypes: [float16]}
