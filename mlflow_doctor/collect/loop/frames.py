"""Reads the Python stack of another thread, without its variables."""

from __future__ import annotations

import gc
import sys
import traceback
from types import FrameType

from mlflow_doctor.collect.loop.location import shown_path
from mlflow_doctor.collect.loop.pauses import pause_of
from mlflow_doctor.core.evidence.time import Frame

_OUTERMOST_KEPT = 12
_INNERMOST_KEPT = 28


def stack_of(thread: int) -> list[Frame]:
    """Return the thread's stack, innermost last, without our own frames or the middle of a deep stack."""
    innermost = _innermost_frame(thread)
    if innermost is None:
        return []
    frames = []
    for frame, line in traceback.walk_stack(innermost):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("mlflow_doctor."):
            frames.append(Frame(module, frame.f_code.co_name, line or 0, shown_path(frame.f_code.co_filename)))
    frames.reverse()
    if frames and frames[-1].file:
        frames += pause_of(thread)
    del frames[_OUTERMOST_KEPT:-_INNERMOST_KEPT]
    return frames


def _innermost_frame(thread: int) -> FrameType | None:
    # Python 3.11 before 3.11.9 deadlocks if a collection of garbage begins inside `_current_frames`.
    pauses_collection = (3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()
    if pauses_collection:
        gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if pauses_collection:
            gc.enable()
