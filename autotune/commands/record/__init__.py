"""`autotune record`: writes the workloads that a program runs as a manifest."""

FOLDERS = "AUTOTUNE_RECORDING"
"""The variable through which a process and its children find the folders of the recordings under way."""
