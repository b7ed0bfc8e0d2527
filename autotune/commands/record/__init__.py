"""`autotune record`: writes the workloads that a program runs as a manifest."""
