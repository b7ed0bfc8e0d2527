"""`autotune cache`: lists, checks, builds, prunes and moves winners."""
