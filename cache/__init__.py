"""Winners that ship with autotune, by device and op. Read-only at run time."""
