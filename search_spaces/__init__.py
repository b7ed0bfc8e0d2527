"""The knobs of the built-in ops: a YAML file per family."""
