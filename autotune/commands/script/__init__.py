"""Runs a user's unedited script: as a child that keeps its signals and status, and with our code in each process."""
