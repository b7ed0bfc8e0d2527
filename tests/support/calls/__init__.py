"""A module for each op family, named as its conformance manifest is."""
