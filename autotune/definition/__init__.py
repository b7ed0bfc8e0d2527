"""What an op declares. Shared by tuning and by dispatch."""
