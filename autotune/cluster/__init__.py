"""`autotune tune --ray`: each workload is a Ray task that runs an ordinary local search."""
