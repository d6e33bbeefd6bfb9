"""Looks at the machine without changing it: CUDA is never initialised here, and torch is never imported."""
