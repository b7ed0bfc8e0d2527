"""Manifests: the workloads that a user wants tuned."""
