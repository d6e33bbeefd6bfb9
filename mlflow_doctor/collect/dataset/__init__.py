"""Counts duplicates, gaps, conflicts, classes and overlap in datasets, with DuckDB.

It reads CSV, TSV, JSON Lines, a JSON array, Parquet and DataFrames. Each row is reduced to a few hashes, which go to
`TMPDIR` once they outgrow their share of memory. Counts are exact up to a collision of 64-bit hashes, which has about
one chance in ten million on 2 million rows. Row numbers count from 1, without the header and empty rows, and are
`file:row` in a dataset of several files. A row of totals or units counts as data. Lists, structures and bytes are
compared exactly, and do not match the same values in a text file.
"""
