"""The exceptions that the doctor raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING

from mlflow_doctor.core.secrets import error_text

if TYPE_CHECKING:
    from mlflow_doctor.core.diagnosis import Diagnosis

_LONGEST_DESCRIPTION = 300


class DoctorError(Exception):
    """Base of our errors. The message is one line that a user can act on."""


class SettingsError(DoctorError, ValueError):
    """A setting has an unknown name or an unusable value."""


class InputError(DoctorError, ValueError):
    """A file, run or server could not be read."""


class NoTraining(InputError):
    """A file is whole, and is no log of a training."""


class NewerFormat(InputError):
    """A stored file was written by a later release."""


class NotChecked(DoctorError):
    """Raised by a rule that lacks the evidence to judge. The message is listed as the reason."""


class Inconclusive(NotChecked):
    """Raised by a rule whose evidence was cut short where it could hide a fault. The run is then not called healthy."""


class _DiagnosisError(DoctorError, RuntimeError):
    def __init__(self, message: str, diagnosis: Diagnosis | None = None) -> None:
        super().__init__(message)
        self.diagnosis = diagnosis


class TrainingStopped(_DiagnosisError):
    """Raised from a logging call or a registration when a diagnosis matches the `stop_on` setting. See `.diagnosis`."""


class PreflightFailed(_DiagnosisError):
    """Raised from `start_run` on a critical preflight finding under the `strict` setting. See `.diagnosis`."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence to append to an error message, or nothing when no choice is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    if not close:
        return ""
    return f" Did you mean {by_lower_case[close[0]]!r}?"


def describe(error: BaseException) -> str:
    """Return an exception as one short line, without secrets."""
    text = " ".join(error_text(error).split())
    if isinstance(error, DoctorError):
        return text
    text = f"{type(error).__name__}: {text}".removesuffix(": ")
    if len(text) > _LONGEST_DESCRIPTION:
        return f"{text[:_LONGEST_DESCRIPTION]}..."
    return text
