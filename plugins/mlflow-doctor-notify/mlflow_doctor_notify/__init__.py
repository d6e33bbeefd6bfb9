"""Sends new diagnoses to Slack, Discord, e-mail or a webhook."""

import atexit
import multiprocessing
import os
import threading

from mlflow_doctor import Diagnosis, RunContext, hookimpl
from mlflow_doctor_notify.message import Notice
from mlflow_doctor_notify.outbox import Outbox
from mlflow_doctor_notify.settings import Settings

_outbox = Outbox()
_was_forked = False


@hookimpl
def doctor_run_start(context: RunContext) -> None:
    Settings.of(context)  # a mistake is reported now, and not when the first diagnosis is lost to it


@hookimpl
def doctor_diagnosis(context: RunContext, diagnosis: Diagnosis) -> None:
    settings = Settings.of(context)
    if settings and diagnosis.severity >= settings.severity:
        _outbox.put(Notice(context.name or context.source, context.url, diagnosis), settings)


@hookimpl
def doctor_run_end(context: RunContext) -> None:
    _outbox.end_by = getattr(context, "end_by", None)  # older releases of mlflow-doctor set no limit
    # A worker ends without `atexit`, and a run that is closed at exit may come after our turn in it.
    if _was_forked or multiprocessing.parent_process() or not threading.main_thread().is_alive():
        _outbox.flush(rationed=True)


@atexit.register
def _at_exit() -> None:
    _outbox.flush(rationed=False)


def _after_fork() -> None:
    """What was waiting is the parent's to send, and its lock may be held by a thread that is not here."""
    global _outbox, _was_forked
    _outbox, _was_forked = Outbox(), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
