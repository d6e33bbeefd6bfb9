"""Messages about the doctor's own trouble. Each is said once a process."""

import contextlib
import sys
from collections.abc import Iterator

from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.signals import ignoring, reraise_if_from_signal
from mlflow_doctor.core.text import printable

# A plugin that calls `sys.exit` must not end the user's training either.
FAILURES = (Exception, SystemExit)

_said: set[str] = set()


def say(message: str) -> None:
    # Not `warnings.warn`, which the user may have turned into errors. And stderr may be closed or missing.
    with ignoring(Exception):
        sys.stderr.write(f"mlflow-doctor: {printable(message)}\n")
        sys.stderr.flush()


def say_once(message: str, topic: str | None = None) -> None:
    if (topic or message) not in _said:
        _said.add(topic or message)
        say(message)


def say_failed(what: str, error: BaseException) -> None:
    say_once(f"{what} failed, and training is not affected: {describe(error)}", what)


@contextlib.contextmanager
def harmless(what: str) -> Iterator[None]:
    """Keep an exception inside the block from the user's code, and say once that `what` failed."""
    try:
        yield
    except FAILURES as error:
        reraise_if_from_signal()
        say_failed(what, error)
