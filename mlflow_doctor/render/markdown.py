"""The short section that a run with a warning, or the parent of a sweep, gets in its description."""

import re
import zlib

from mlflow_doctor.core.diagnosis import Severity
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.text import printable

_BEGIN, _END = "<!-- mlflow-doctor:begin -->", "<!-- mlflow-doctor:end -->"
_BODY = rf"{_BEGIN}((?:(?!{_BEGIN}).)*?){_END}"
_SECTION = re.compile(rf"\A{_BODY}(?:\n\n)?|(?:\n\n)?{_BODY}", re.DOTALL)
_CHECKSUMS = re.compile(r"<!-- mlflow-doctor:lines ([0-9a-f ]*) -->")
"""One for each line that we wrote, which tells them from lines that a user has typed or changed."""
_LINE_WITHOUT_CHECKSUM = re.compile(r"\*\*mlflow-doctor: .*\)|- \*\*[a-z0-9-]+\*\*( at step -?\d+)?: .*|- and \d+ more")
_MOST_CAUSES = 3
_LONGEST_SENTENCE = 240
_SHORT_DESCRIPTION = 160
"""Characters. The UI folds a description after four lines, so our section goes before a longer one."""


def escape(text: str) -> str:
    """Markup as character references. The UI's Markdown does not honour a backslash before every character."""
    one_line = printable(" ".join(text.split()))
    return re.sub(
        r"[\\`*\[\]<>&|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", lambda m: f"&#{ord(m[0])};", one_line
    )


def section(report: Report, link: str | None, page: str = "") -> str:
    """The first line names every warning, since the UI may fold the rest away."""
    causes = [found for found in report.causes if found.severity >= Severity.WARNING]
    if not causes and not report.sweep:
        return ""
    where = f"[open the full report]({link})" if link else f"the full report is the artifact {escape(page)}"
    gist = ", ".join(report.flagged_rules) or report.summary
    lines = [f"**mlflow-doctor: {report.label}** · {escape(gist)} · {where}", ""]
    for found in causes[:_MOST_CAUSES]:
        when = "" if found.step is None else f" at step {found.step}"
        advice = f" {escape(found.suggestions[0][:_LONGEST_SENTENCE])}" if found.suggestions else ""
        problem = escape(found.problem[:_LONGEST_SENTENCE].rstrip("."))
        lines.append(f"- **{escape(found.rule)}**{when}: {problem}.{advice}")
    if len(causes) > _MOST_CAUSES:
        lines.append(f"- and {len(causes) - _MOST_CAUSES} more")
    lines += [f"- {escape(text)}." for text in (report.sweep["ranges"][:_MOST_CAUSES] if report.sweep else ())]
    checksums = f"<!-- mlflow-doctor:lines {' '.join(_checksum(line) for line in lines if line)} -->"
    return "\n".join([_BEGIN, "", *lines, "", checksums + _END])


def has_section(description: str) -> bool:
    return _SECTION.search(description) is not None


def with_section(description: str, new: str, limit: int) -> str:
    """The description with our section replaced, added or removed. The user's text is never cut to make room."""
    theirs = _SECTION.sub(_users_lines, description)
    if not new or len(theirs) + len(new) + 2 > limit:
        return theirs
    if not theirs:
        return new
    is_short = len(theirs) <= _SHORT_DESCRIPTION and "\n" not in theirs.strip()
    return f"{theirs}\n\n{new}" if is_short else f"{new}\n\n{theirs}"


def _users_lines(found: re.Match[str]) -> str:
    """What a user typed inside our section, which is moved out of it."""
    body = found[1] or found[2] or ""
    listed = _CHECKSUMS.search(body)

    def is_ours(line: str) -> bool:
        return _checksum(line) in listed[1].split() if listed else bool(_LINE_WITHOUT_CHECKSUM.fullmatch(line.strip()))

    typed = "\n".join(line for line in _CHECKSUMS.sub("", body).split("\n") if not is_ours(line)).strip("\r\n")
    if not typed.strip():
        return ""
    return "\n\n" * (found.start() > 0) + typed + "\n\n" * (found.end() < len(found.string))


def _checksum(line: str) -> str:
    return f"{zlib.crc32(line.strip().encode(errors='replace')):08x}"
