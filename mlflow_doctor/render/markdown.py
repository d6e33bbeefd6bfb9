"""The short section that a run with a warning gets in its description."""

import re

from mlflow_doctor.core.diagnosis import Severity
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.text import printable

_BEGIN, _END = "<!-- mlflow-doctor:begin -->", "<!-- mlflow-doctor:end -->"
_SECTION = re.compile(rf"(?:\n\n)?{_BEGIN}(?:(?!{_BEGIN}).)*?{_END}", re.DOTALL)
_MOST_CAUSES = 3


def escape(text: str) -> str:
    """Markup as character references. The UI's Markdown does not honour a backslash before every character."""
    one_line = printable(" ".join(text.split()))
    return re.sub(
        r"[\\`*\[\]<>&|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", lambda m: f"&#{ord(m[0])};", one_line
    )


def section(report: Report, link: str) -> str:
    """Nothing for a run with no warning. The UI folds a description after four lines, so the link comes first."""
    causes = [found for found in report.causes if found.severity >= Severity.WARNING]
    if not causes:
        return ""
    lines = [f"**mlflow-doctor: {report.status}** · [open the full report]({link})", ""]
    for found in causes[:_MOST_CAUSES]:
        when = "" if found.step is None else f" at step {found.step}"
        advice = f" {escape(found.suggestions[0][:240])}" if found.suggestions else ""
        lines.append(f"- **{escape(found.rule)}**{when}: {escape(found.problem[:240].rstrip('.'))}.{advice}")
    if len(causes) > _MOST_CAUSES:
        lines.append(f"- and {len(causes) - _MOST_CAUSES} more")
    return "\n".join([_BEGIN, "", *lines, "", _END])


def with_section(description: str, new: str, limit: int) -> str:
    """The description with our section replaced, added or removed. The user's text is never cut to make room."""
    theirs = _SECTION.sub("", description)
    if not new or len(theirs) + len(new) + 2 > limit:
        return theirs
    if found := _SECTION.search(description):
        before, after = description[: found.start()], _SECTION.sub("", description[found.end() :])
    else:
        before, after = description, ""
    return before + "\n\n" * bool(before) + new + after
