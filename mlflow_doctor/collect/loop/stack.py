"""Finds how much stack the current thread has."""

from __future__ import annotations

import ctypes
import sys
import threading

from mlflow_doctor.core.signals import reraise_if_from_signal

_SMALL_STACK = 128 * 1024
"""This is assumed where the system does not say. It is musl's size for a thread, the smallest in common use."""
_ATTRIBUTES_BYTES = 256
_thread = threading.local()


def stack_bytes() -> int:
    """Return the size of this thread's stack."""
    if not hasattr(_thread, "size"):
        try:
            _thread.size = _ask_the_system() or _SMALL_STACK
        except (AttributeError, OSError, TypeError):
            reraise_if_from_signal()
            _thread.size = _SMALL_STACK
    return _thread.size


def _ask_the_system() -> int:
    library = ctypes.CDLL(None)
    thread = ctypes.c_void_p(threading.get_ident())
    if sys.platform == "darwin":
        library.pthread_get_stacksize_np.restype = ctypes.c_size_t
        return library.pthread_get_stacksize_np(thread)
    attributes = ctypes.create_string_buffer(_ATTRIBUTES_BYTES)
    size = ctypes.c_size_t()
    if library.pthread_getattr_np(thread, attributes) == 0:
        library.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        library.pthread_attr_destroy(attributes)
    return size.value
