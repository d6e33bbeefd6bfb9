"""Traces what a script computes, as fingerprints, and finds where two traces part.

`records.py` is what a trace holds. The modules that write one run in the script's process, and need only torch.
"""
