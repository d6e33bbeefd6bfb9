"""A user's decision to live with what one rule finds.

It is written as a reason, after `warning:` or `critical:` for the worst severity that it covers. With neither, a
project's setting covers warnings, and a tag that was set by hand covers any severity.
"""

from __future__ import annotations

from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Severity

ACCEPT_TAG = "doctor.accept."
"""With a rule's name after it, this is the tag that holds a run's reason to accept that rule."""


@dataclass(frozen=True)
class Acceptance:
    """A reason, and the worst severity that it covers. It is written as in "warning: the data is noisy"."""

    reason: str
    up_to: Severity

    @classmethod
    def parse(cls, text: str, default: Severity) -> Acceptance:
        """Return the acceptance in a tag or a setting. It covers `default` unless it begins with a severity."""
        text = " ".join(text.split())
        first, colon, reason = text.partition(":")
        if colon and first.lower() in (Severity.WARNING, Severity.CRITICAL):
            return cls(reason.strip(), Severity(first.lower()))
        return cls(text, default)

    def __str__(self) -> str:
        return f"{self.up_to}: {self.reason}"
