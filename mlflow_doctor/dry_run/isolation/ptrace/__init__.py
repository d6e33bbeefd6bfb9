"""Isolates without a namespace, as in a container: each call that names a file is stopped, and its path rewritten.

`confinement.py` makes the kernel stop those calls, `tracer.py` receives them, `calls.py` says what each one means, and
`layer.py` is the private view of the files. A call's data never passes through us, so reading and writing cost nothing.
"""
