"""Dense and grouped convolutions on CUDA, as implicit matrix products."""
