"""A package for each command. Each has one function, which the command line calls too."""
