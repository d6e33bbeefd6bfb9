"""Runs the user's command so that it leaves no trace, and learns from its first steps.

`launch.py` runs in our own process. It talks through a `Workspace` with `script/`, which runs in each of the command's.
"""
