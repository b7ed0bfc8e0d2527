"""Kernel pieces that op families share."""
