"""`autotune bench`: times what serves each workload beside its peers."""
