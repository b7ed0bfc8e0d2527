# yaml-language-server: $schema=../manifest.schema.json
# `m` rows, `k` reduced and `n` columns. Tags: `speed` is the set for tensor cores, and `small` is operator_benchmark's.
addmm:
  workloads:
    - &speed {m: 128, k: 64, n: 512, dtypes: [float16, bfloat16], devices: [cuda], tags: [speed]}
    - {<<: *speed, m: 1024, k: 1024, n: 1024}
    - {<<: *speed, m: 4096, k: 4096, n: 4096}
    - {<<: *speed, m: 16, k: 7168, n: 4096}
    - {<<: *speed, m: 128, k: 7168, n: 2112}
    - {<<: *speed, m: 4096, k: 2048, n: 7168}
    - {<<: *speed, m: 3000, k: 512, n: 4096}
    - {m: 1, k: 1, n: 1, tags: [small]}
    - {m: 64, k: 64, sweep: {n: [64, 128]}, tags: [small]}
    - {sweep: {m: [8, 128], k: [32, 64], n: [256, 512]}, tags: [small]}
