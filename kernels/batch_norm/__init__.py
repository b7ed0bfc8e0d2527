"""Batch norm, forward and backward."""
