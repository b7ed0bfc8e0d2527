"""The files that make up the page."""
