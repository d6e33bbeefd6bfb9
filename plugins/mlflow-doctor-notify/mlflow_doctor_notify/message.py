"""Diagnoses as one message of plain text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mlflow_doctor import Diagnosis, Severity

MOST_SHOWN = 10
_LONGEST_BODY = 1700
"""Discord takes 2,000 characters, the title included."""

# No escape means the same to every service, so what any of them would obey becomes a character that looks like it.
_LOOK_ALIKES = str.maketrans("@<>[]*~|`", "\uff20\u2039\u203a()\u2217\u223c\u00a6'")
_EMPHASIS = re.compile(r"(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word, as in grad_norm, is not markup
_KINDS = {Severity.INFO: "info", Severity.WARNING: "warning", Severity.CRITICAL: "failure"}


@dataclass(frozen=True)
class Notice:
    run: str
    url: str | None
    diagnosis: Diagnosis


def compose(notices: Sequence[Notice], count: int) -> dict[str, str]:
    """Arguments for Apprise's `notify`. `notices` are the worst of `count`, worst first."""
    parts: list[str] = []
    for notice in notices:
        part = _describe(notice)
        if parts and len("\n\n".join([*parts, part])) > _LONGEST_BODY:
            break
        parts.append(part)
    if count > len(parts):
        parts.append(f"And {count - len(parts):,} more.")
    worst = notices[0].diagnosis
    others = f" (+{count - 1:,} more)" if count > 1 else ""
    return {
        "title": f"mlflow-doctor: {plain(worst.rule, 40)} in {plain(notices[0].run, 80) or 'a run'}{others}",
        "body": "\n\n".join(parts),
        "notify_type": _KINDS[worst.severity],
    }


def _describe(notice: Notice) -> str:
    found = notice.diagnosis
    where = f" in {plain(notice.run, 80)}" if notice.run else ""
    when = "" if found.step is None else f" at step {found.step}"
    lines = [f"{found.severity.upper()} {plain(found.rule, 40)}{where}{when}: {plain(found.problem, 300)}"]
    if found.explained_by:
        lines.append(f"Likely cause: {plain(found.explained_by, 40)}")
    elif found.suggestions:
        lines.append(f"Try: {plain(found.suggestions[0], 300)}")
    return "\n".join([*lines, notice.url] if notice.url else lines)


def plain(text: str, longest: int) -> str:
    """`text` on one line, such that no chat service finds a mention, markup or a disguised link in it."""
    text = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    text = text if len(text) <= longest else f"{text[: longest - 1]}\u2026"
    return _EMPHASIS.sub("\uff3f", text.translate(_LOOK_ALIKES)).replace("://", ":\u200b//")
