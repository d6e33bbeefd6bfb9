"""Compares two runs: `profile` reads each, `results` and `differences` compare them, and `answer` sums that up."""
