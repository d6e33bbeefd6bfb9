"""Runs a command so that it sees the machine as it is, reads back what it writes, and leaves every file as it was.

`session.py` runs in our own process, and starts `runner.py` in another for each command. The runner outlives us if we
are killed, and uses one of the ways to isolate: `overlay.py`, `ptrace/` or `sandbox.py`.

Each is tried on a small program, and the first that works is used. A script that crashes on something that an overlay
refuses, such as renaming an old folder, is run again by the next way. `ptrace` needs Linux 4.8 on x86-64 or ARM64. From
Linux 5.19, Landlock also denies every other write there, except under `--log`, which the sandbox refuses.

No file is copied to be read. One that is opened to be changed or linked is copied first, and an overlay in a user
namespace also copies a file to rename it. NumPy's `memmap` of a large file copies only the pages that change.
"""
