"""The probe: the hooks in torch that raise loop events, and the built-in observers.

`waking`, `router`, `collector`, `session` and `function_trace` can be imported without importing torch.
"""
