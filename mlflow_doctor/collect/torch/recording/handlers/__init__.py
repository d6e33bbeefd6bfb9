"""The handlers of torch's calls, by the part of the loop. Each is named as its call is in `patches/install.py`.

A handler takes the arguments of the function that was called, after its result if it has returned. It must accept any
that the user might give, since torch has yet to check them.
"""
