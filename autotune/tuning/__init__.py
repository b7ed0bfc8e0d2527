"""The tuning half: runs the searches of a manifest on workers, and stores their winners."""
