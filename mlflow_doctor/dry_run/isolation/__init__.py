"""Runs a command so that it sees the machine as it is, reads back what it writes, and leaves every file as it was.

`session.py` runs in our own process, and starts `runner.py` in another for each command. The runner outlives us if we
are killed, and uses one of the ways to isolate: `overlay.py`, `ptrace/` or `sandbox.py`.
"""
