"""Diagnoses as one message of plain text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mlflow_doctor import Diagnosis, Severity

MOST_SHOWN = 10
_LONGEST_MESSAGE = 1000
"""Pushover and Teams take about this many characters, the title included, and lose or refuse the rest."""
_LONGEST_RULE, _LONGEST_RUN, _LONGEST_SENTENCE, _LONGEST_LINK = 40, 60, 200, 250
"""With these, a title and one diagnosis always fit."""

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
    worst = notices[0].diagnosis
    others = f" (+{count - 1:,} more)" if count > 1 else ""
    run = plain(notices[0].run, _LONGEST_RUN) or "a run"
    title = f"mlflow-doctor: {plain(worst.rule, _LONGEST_RULE)} in {run}{others}"
    bodies = [_body(notices[:shown], count) for shown in range(len(notices), 0, -1)]
    body = next((each for each in bodies if len(f"{title}\r\n{each}") <= _LONGEST_MESSAGE), bodies[-1])
    return {"title": title, "body": body, "notify_type": _KINDS[worst.severity]}


def _body(notices: Sequence[Notice], count: int) -> str:
    rest = [f"And {count - len(notices):,} more."] if count > len(notices) else []
    return "\n\n".join([*map(_describe, notices), *rest])


def _describe(notice: Notice) -> str:
    found = notice.diagnosis
    where = f" in {plain(notice.run, _LONGEST_RUN)}" if notice.run else ""
    when = "" if found.step is None else f" at step {found.step}"
    problem = plain(found.problem, _LONGEST_SENTENCE)
    lines = [f"{found.severity.upper()} {plain(found.rule, _LONGEST_RULE)}{where}{when}: {problem}"]
    if found.explained_by:
        lines.append(f"Likely cause: {plain(found.explained_by, _LONGEST_RULE)}")
    elif found.suggestions:
        lines.append(f"Try: {plain(found.suggestions[0], _LONGEST_SENTENCE)}")
    return "\n".join([*lines, notice.url] if notice.url and len(notice.url) <= _LONGEST_LINK else lines)


def plain(text: str, longest: int) -> str:
    """`text` on one line, such that no chat service finds a mention, markup or a disguised link in it."""
    text = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    text = text.translate(_LOOK_ALIKES).replace("://", ":\u200b//")
    return _EMPHASIS.sub("\uff3f", text if len(text) <= longest else f"{text[: longest - 1]}\u2026")
