"""Counts duplicates, gaps, conflicts, classes and overlap in datasets, with DuckDB."""
