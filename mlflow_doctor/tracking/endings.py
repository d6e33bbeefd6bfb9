"""How a run ended, as evidence. Tells a crash from the endings that only look like one."""

from __future__ import annotations

import sys
import traceback

from mlflow_doctor.core.errors import PreflightFailed, TrainingStopped
from mlflow_doctor.core.evidence.process import Ending, How
from mlflow_doctor.core.secrets import error_text

_SIGNAL_EXITS = (130, 143, -2, -15)  # SIGINT and SIGTERM
_CANCELLED = {"CancelledError", "GeneratorExit", "KeyboardInterrupt", "SIGTERMException", "BdbQuit"}
_LONGEST_MESSAGE = 600


def describe(error: BaseException | None, status: str | None) -> Ending:
    if error is None:
        return Ending("ended", status)
    if kind := _on_purpose(error):
        return Ending(kind, status)
    everywhere = traceback.walk_tb(error.__traceback__)
    frames = [each for each in everywhere if not each[0].f_globals.get("__name__", "").startswith("mlflow_doctor.")]
    places = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
    users = [place for place in places if not any(part in place[0] for part in ("-packages", "/lib/python", "<frozen"))]
    where = "{}:{} in {}".format(*(users or places)[-1]) if places else None
    message = error_text(error)[:_LONGEST_MESSAGE]
    return Ending(
        "crash",
        status,
        exception=type(error).__name__,
        message=message,
        where=where,
        ended_process=error is uncaught(),
    )


def _on_purpose(error: BaseException) -> How | None:
    names = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, TrainingStopped | PreflightFailed):
        return "stopped"
    if any("Pruned" in name for name in names):
        return "pruned"
    if names & _CANCELLED:
        return "interrupted"
    if isinstance(error, SystemExit):
        if error.code in _SIGNAL_EXITS:
            return "interrupted"
        if error.code in (None, 0):
            return "exited"
        # Lightning answers Ctrl-C with `sys.exit(1)`.
        return _on_purpose(error.__context__) if error.__context__ else None
    return _on_purpose(error.__cause__) if error.__cause__ else None


def uncaught() -> BaseException | None:
    """The exception that is ending this process, if one is.

    Notebooks, prompts and pytest also leave `sys.last_value` behind, for errors that they survived.
    """
    error = getattr(sys, "last_value", None)
    trace = getattr(error, "__traceback__", None)
    if trace is None or hasattr(sys, "ps1") or sys.flags.interactive:
        return None
    outermost = trace.tb_frame
    reached_the_top = outermost.f_back is None and outermost.f_code.co_name in ("<module>", "_run_module_as_main")
    return error if reached_the_top else None


def raised_before(failure: BaseException | None) -> BaseException | None:
    """The user's exception that was in flight when MLflow failed, at the far end of the chain of MLflow's own."""
    while failure is not None:
        frames = [frame for frame, _ in traceback.walk_tb(failure.__traceback__)]
        caught_in = frames[0].f_globals.get("__name__", "") if frames else "mlflow"
        if not caught_in.startswith(("mlflow", "urllib3", "requests", "sqlalchemy", "http.", "socket", "contextlib")):
            return failure
        failure = failure.__context__
    return None


def identity(error: BaseException | None) -> tuple[int, str] | None:
    """Recognises an exception later. Holding it would keep its frames, and so the user's model, alive."""
    return None if error is None else (id(error), f"{type(error).__name__}: {error_text(error)[:200]}")
