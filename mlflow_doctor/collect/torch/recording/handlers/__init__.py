"""The handlers of torch's calls, by the part of the loop. Each is named as its call is in `patches/install.py`.

A handler takes the arguments of the function that was called, after its result if it has returned. It must accept any
that the user might give, since torch has yet to check them.

On a step that is not sampled, a handler makes no event that nobody wants. It is not hidden from autograd and the user's
modes then, so whatever reads a tensor goes through `unnoticed`.
"""
