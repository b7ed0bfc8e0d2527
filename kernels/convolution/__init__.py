"""2-D convolution and its gradients."""
