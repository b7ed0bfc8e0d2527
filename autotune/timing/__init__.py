"""Times a call, and sums up its samples."""
