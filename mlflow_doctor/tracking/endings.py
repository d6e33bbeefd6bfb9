"""How a run ended, as evidence. Tells a crash from the endings that only look like one."""

from __future__ import annotations

import sys
import traceback

from mlflow_doctor.collect.loop.location import shown_path
from mlflow_doctor.core.errors import PreflightFailed, TrainingStopped
from mlflow_doctor.core.evidence.process import Ending, How
from mlflow_doctor.core.secrets import error_text
from mlflow_doctor.core.tracebacks import without_code

_SIGNAL_EXITS = (130, 143, -2, -15)  # SIGINT and SIGTERM
_CANCELLED = {"CancelledError", "GeneratorExit", "KeyboardInterrupt", "SIGTERMException", "BdbQuit"}
_LONGEST_MESSAGE = 600
_IDENTIFYING_CHARACTERS = 200
_MODULES_OF_MLFLOWS_CALLS = ("mlflow", "urllib3", "requests", "sqlalchemy", "http.", "socket", "contextlib")


def describe(error: BaseException | None, status: str | None) -> Ending:
    """Return the ending of a run that MLflow gave this status, because of this exception or of none."""
    if error is None:
        return Ending("ended", status)
    how = _on_purpose(error)
    if how:
        return Ending(how, status)
    return Ending(
        "crash",
        status,
        exception=type(error).__name__,
        where=_where_raised(error),
        message=without_code(error_text(error))[:_LONGEST_MESSAGE],
        ended_process=error is uncaught(),
    )


def _where_raised(error: BaseException) -> str | None:
    """Return the innermost line of the user's code in the traceback, or else the innermost that is not ours."""
    innermost = None
    innermost_of_user = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("mlflow_doctor."):
            continue
        file = frame.f_code.co_filename
        innermost = f"{shown_path(file) or file}:{line} in {frame.f_code.co_name}"
        if shown_path(file):
            innermost_of_user = innermost
    return innermost_of_user or innermost


def _on_purpose(error: BaseException) -> How | None:
    """Return how the run was ended on purpose, or None if the exception is a crash."""
    names = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, TrainingStopped | PreflightFailed):
        return "stopped"
    if any("Pruned" in name for name in names):
        return "pruned"
    if names & _CANCELLED:
        return "interrupted"
    earlier = error.__cause__
    if isinstance(error, SystemExit):
        if error.code in _SIGNAL_EXITS:
            return "interrupted"
        if error.code in (None, 0):
            return "exited"
        earlier = error.__context__  # Lightning answers Ctrl-C with `sys.exit(1)`.
    if not earlier:
        return None
    return _on_purpose(earlier)


def uncaught() -> BaseException | None:
    """Return the exception that is ending this process, if one is.

    Notebooks, prompts and pytest also leave `sys.last_value` behind, for errors that they survived.
    """
    error = getattr(sys, "last_value", None)
    trace = getattr(error, "__traceback__", None)
    is_interactive = hasattr(sys, "ps1") or sys.flags.interactive
    if trace is None or is_interactive:
        return None
    outermost = trace.tb_frame
    reached_the_top = outermost.f_back is None and outermost.f_code.co_name in ("<module>", "_run_module_as_main")
    if not reached_the_top:
        return None
    return error


def raised_before(failure: BaseException | None) -> BaseException | None:
    """Return the user's exception that was in flight when MLflow failed. It ends the chain of MLflow's own."""
    while failure is not None:
        trace = failure.__traceback__
        if trace is not None:
            caught_in = trace.tb_frame.f_globals.get("__name__", "")
            if not caught_in.startswith(_MODULES_OF_MLFLOWS_CALLS):
                return failure
        failure = failure.__context__
    return None


def identity(error: BaseException | None) -> tuple[int, str] | None:
    """Return what recognises an exception later. Holding it would keep its frames, and so the user's model, alive."""
    if error is None:
        return None
    return id(error), f"{type(error).__name__}: {error_text(error)[:_IDENTIFYING_CHARACTERS]}"
