"""A convolution and the batch norm after it, as one op. Start with definition.py."""
