"""`autotune.patch`: swaps the layers of a model for those that op families declare."""
