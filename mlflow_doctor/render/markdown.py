"""The short section that a run with a warning, or the parent of a sweep, gets in its description."""

import re
import zlib

from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.text import printable

_BEGIN = "<!-- mlflow-doctor:begin -->"
_END = "<!-- mlflow-doctor:end -->"
_BODY = rf"{_BEGIN}((?:(?!{_BEGIN}).)*?){_END}"
_SECTION = re.compile(rf"\A{_BODY}(?:\n\n)?|(?:\n\n)?{_BODY}", re.DOTALL)
_CHECKSUMS = re.compile(r"<!-- mlflow-doctor:lines ([0-9a-f ]*) -->")
"""One for each line that we wrote, which tells them from lines that a user has typed or changed."""
_LINE_WITHOUT_CHECKSUM = re.compile(r"\*\*mlflow-doctor: .*\)|- \*\*[a-z0-9-]+\*\*( at step -?\d+)?: .*|- and \d+ more")
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
"""Markdown's own characters, an underscore at the edge of a word, and what would make an address a link."""
_PARAGRAPH_BREAK = "\n\n"
_MOST_CAUSES = 3
_LONGEST_SENTENCE = 240
_SHORT_DESCRIPTION = 160
"""Characters. The UI folds a description after four lines, so our section goes before a longer one."""


def escape(text: str) -> str:
    """Return the text on one line, with its markup as character references.

    The UI's Markdown does not honour a backslash before every character.
    """
    one_line = printable(" ".join(text.split()))
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", one_line)


def section(report: Report, link: str | None, page: str = "") -> str:
    """Return our section, or nothing. Its first line names every warning, since the UI may fold the rest away."""
    causes = [found for found in report.causes if found.severity >= Severity.WARNING]
    if not causes and not report.sweep:
        return ""
    if link:
        where = f"[open the full report]({link})"
    else:
        where = f"the full report is the artifact {escape(page)}"
    gist = ", ".join(report.flagged_rules) or report.summary
    lines = [f"**mlflow-doctor: {report.label}** · {escape(gist)} · {where}", ""]
    lines += [_bullet(found) for found in causes[:_MOST_CAUSES]]
    if len(causes) > _MOST_CAUSES:
        lines.append(f"- and {len(causes) - _MOST_CAUSES} more")
    if report.sweep:
        lines += [f"- {escape(text)}." for text in report.sweep["ranges"][:_MOST_CAUSES]]
    checksums = " ".join(_checksum(line) for line in lines if line)
    return "\n".join([_BEGIN, "", *lines, "", f"<!-- mlflow-doctor:lines {checksums} -->{_END}"])


def _bullet(found: Diagnosis) -> str:
    line = f"- **{escape(found.rule)}**"
    if found.step is not None:
        line += f" at step {found.step}"
    problem = found.problem[:_LONGEST_SENTENCE].rstrip(".")
    line += f": {escape(problem)}."
    if found.suggestions:
        line += f" {escape(found.suggestions[0][:_LONGEST_SENTENCE])}"
    return line


def has_section(description: str) -> bool:
    return _SECTION.search(description) is not None


def with_section(description: str, new: str, limit: int) -> str:
    """Return the description with our section replaced, added or removed. The user's text is never cut to make room."""
    theirs = _SECTION.sub(_users_lines, description)
    fits = len(theirs) + len(_PARAGRAPH_BREAK) + len(new) <= limit
    if not new or not fits:
        return theirs
    if not theirs:
        return new
    is_short = len(theirs) <= _SHORT_DESCRIPTION and "\n" not in theirs.strip()
    if is_short:
        return theirs + _PARAGRAPH_BREAK + new
    return new + _PARAGRAPH_BREAK + theirs


def _users_lines(found: re.Match[str]) -> str:
    """Return what a user typed inside our section, which is moved out of it."""
    body = found[1] or found[2] or ""
    checksums = _CHECKSUMS.search(body)

    def is_ours(line: str) -> bool:
        if checksums:
            return _checksum(line) in checksums[1].split()
        return bool(_LINE_WITHOUT_CHECKSUM.fullmatch(line.strip()))

    lines = _CHECKSUMS.sub("", body).split("\n")
    typed = "\n".join(line for line in lines if not is_ours(line)).strip("\r\n")
    if not typed.strip():
        return ""
    if found.start() > 0:
        typed = _PARAGRAPH_BREAK + typed
    if found.end() < len(found.string):
        typed += _PARAGRAPH_BREAK
    return typed


def _checksum(line: str) -> str:
    return f"{zlib.crc32(line.strip().encode(errors='replace')):08x}"
