"""Reads the Python stack of another thread, without its variables."""

from __future__ import annotations

import gc
import sys
import traceback

from mlflow_doctor.collect.loop.location import shown_path
from mlflow_doctor.collect.loop.pauses import pause_of
from mlflow_doctor.core.evidence.time import Frame

_OUTERMOST, _INNERMOST = 12, 28


def stack_of(thread: int) -> list[Frame]:
    """Innermost last, without our own frames. The middle of a deep stack is left out."""
    # Python 3.11 before 3.11.9 deadlocks if a collection of garbage begins inside `_current_frames`.
    pauses_collection = (3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()
    if pauses_collection:
        gc.disable()
    try:
        innermost = sys._current_frames().get(thread)
    finally:
        if pauses_collection:
            gc.enable()
    frames = [
        Frame(module, frame.f_code.co_name, line or 0, shown_path(frame.f_code.co_filename))
        for frame, line in (traceback.walk_stack(innermost) if innermost else ())
        if not (module := str(frame.f_globals.get("__name__"))).startswith("mlflow_doctor.")
    ][::-1]
    if frames and frames[-1].file:
        frames += pause_of(thread)
    return frames if len(frames) <= _OUTERMOST + _INNERMOST else frames[:_OUTERMOST] + frames[-_INNERMOST:]
