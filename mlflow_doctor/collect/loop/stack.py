"""Finds how much stack the current thread has."""

from __future__ import annotations

import ctypes
import sys
import threading

from mlflow_doctor.core.signals import reraise_if_from_signal

_SMALL = 128 * 1024
"""Assumed where the system does not say. It is musl's size for a thread, the smallest in common use."""
_ATTRIBUTES_BYTES = 256
_thread = threading.local()


def stack_bytes() -> int:
    if not hasattr(_thread, "size"):
        try:
            _thread.size = _ask_the_system() or _SMALL
        except (AttributeError, OSError, TypeError):
            reraise_if_from_signal()
            _thread.size = _SMALL
    return int(_thread.size)


def _ask_the_system() -> int:
    library, thread = ctypes.CDLL(None), ctypes.c_void_p(threading.get_ident())
    if sys.platform == "darwin":
        library.pthread_get_stacksize_np.restype = ctypes.c_size_t
        return int(library.pthread_get_stacksize_np(thread))
    attributes, size = ctypes.create_string_buffer(_ATTRIBUTES_BYTES), ctypes.c_size_t()
    if library.pthread_getattr_np(thread, attributes) == 0:
        library.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        library.pthread_attr_destroy(attributes)
    return size.value
