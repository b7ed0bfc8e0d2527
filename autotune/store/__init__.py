"""The cache folder: winners, trial logs and binaries."""
