"""A user's package, which workers can have only if it travels to them."""
