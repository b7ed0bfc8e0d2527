"""The built-in ops, a folder for each family. Importing them does not import TileLang."""
