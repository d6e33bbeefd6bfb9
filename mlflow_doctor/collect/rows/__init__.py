"""Bounded samples of rows, and what two of them have in common. This needs only NumPy."""
