"""Comparisons between processes, with no collective."""
