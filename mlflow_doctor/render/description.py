"""The short section that a run with a warning, or the parent of a sweep, gets in its description.

People edit around it and inside it, and a store may cut it short. So each of its pieces is known by itself: the
marks by their text, and the lines by the checksums that both marks carry.
"""

import re
import zlib

from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.text import listed
from mlflow_doctor.render.markdown import escape

_BEGIN = "<!-- mlflow-doctor:begin -->"
_END = "<!-- mlflow-doctor:end -->"
_MARK = r"<!--\s*mlflow-doctor:(?:begin|end|lines[0-9a-f\s]*)\s*-->"
_CHECKSUMS = re.compile(r"<!--\s*mlflow-doctor:lines([0-9a-f\s]*)-->")
_HEADING = (
    r"^\*\*mlflow-doctor: \w+\*\* \S+ (?:[\w-]+(?:(?:,| and) [\w-]+)*(?: more)?|[\dA-Z].*?) \S+ "
    r"(?:\[open the full report\]\([^\s)]*\)|the full report is the artifact \S+)"
)
"""What a user adds to the end of this line is kept, without leaving a second verdict beside ours."""
_BULLET = r"- (?:\*\*[a-z0-9-]+\*\*(?: at step -?\d+)?: .*|and \d+ more|\S+ works .*, and fails .*)"
_WITHOUT_CHECKSUMS = rf"{_HEADING}(?:\s*^{_BULLET})*"
_OLDEST_SECTION = rf"^\*\*mlflow-doctor: .*\)(?:\s*^{_BULLET})*"
"""This is looked for only beside our marks, since it would also find `--format markdown` that a user has pasted."""
_PARAGRAPH_BREAK = "\n\n"
_ANY_PARAGRAPH_BREAK = r"(?:\r?\n){2}"
_MOST_RULES = 4
_LONGEST_SENTENCE = 160
_SHORT_DESCRIPTION = 160
"""Characters. The UI folds a description after four lines, so our section goes before a longer one."""


def section(report: Report, link: str | None, page: str = "") -> str:
    """Return our section, or nothing: a line with the verdict, and one with the first cause and what to change."""
    flagged = report.flagged
    if not flagged and not report.sweep:
        return ""
    if link:
        where = f"[open the full report]({link})"
    else:
        where = f"the full report is the artifact {escape(page)}"
    gist = listed(report.flagged_rules, _MOST_RULES) or report.summary
    lines = [f"**mlflow-doctor: {report.label}** · {escape(gist)} · {where}"]
    if flagged:
        lines.append(_bullet(flagged[0]))
    elif report.sweep and report.sweep["ranges"]:
        lines.append(f"- {escape(report.sweep['ranges'][0])}.")
    checksums = f"<!-- mlflow-doctor:lines {' '.join(map(_checksum, lines))} -->"
    return _PARAGRAPH_BREAK.join([_BEGIN + checksums, *lines, checksums + _END])


def _bullet(found: Diagnosis) -> str:
    line = f"- **{escape(found.rule)}**"
    if found.step is not None:
        line += f" at step {found.step}"
    line += ": "
    if found.location:
        line += f"{escape(found.location)}: "
    line += _sentence(found.problem)
    if found.suggestions:
        line += f" {_sentence(found.suggestions[0])}"
    return line


def _sentence(text: str) -> str:
    if len(text) > _LONGEST_SENTENCE:
        return escape(text[:_LONGEST_SENTENCE].rsplit(" ", 1)[0]) + "…"
    return escape(text.rstrip(".")) + "."


def has_section(description: str) -> bool:
    return re.search(_HEADING, description, re.MULTILINE) is not None


def with_section(description: str, new: str, limit: int) -> str:
    """Return the description with our section replaced, added or removed. The user's text is never cut to make room."""
    theirs = _users_text(description)
    fits = len(theirs) + len(_PARAGRAPH_BREAK) + len(new) <= limit
    if not new or not fits:
        return theirs
    if not theirs:
        return new
    is_short = len(theirs) <= _SHORT_DESCRIPTION and "\n" not in theirs.strip()
    if is_short:
        return theirs + _PARAGRAPH_BREAK + new
    return new + _PARAGRAPH_BREAK + theirs


def _users_text(description: str) -> str:
    """Return the description without any piece of ours."""
    checksums = " ".join(_CHECKSUMS.findall(description)).split()
    pieces = [_MARK, _WITHOUT_CHECKSUMS]
    if re.search(_MARK, description):
        pieces.append(_OLDEST_SECTION)
    if checksums:
        lines = [line.strip() for line in re.sub(_MARK, "\n", description).split("\n")]
        ours = [_as_a_whole_line(line) for line in lines if line and _checksum(line) in checksums]
        pieces = [_MARK, *ours, _HEADING]
    piece = f"(?:{'|'.join(pieces)})"
    first, *rest = re.split(rf"({piece}(?:\s*{piece})*)", description, flags=re.MULTILINE)
    text = first
    for stretch, after in zip(rest[::2], rest[1::2], strict=True):
        text = _joined(text, after, was_whole=stretch.startswith(_BEGIN) and stretch.endswith(_END))
    return text


def _as_a_whole_line(text: str) -> str:
    """Return a pattern that finds the text only where nothing but our marks shares its line."""
    return rf"(?:^|(?<=-->))[ \t]*{re.escape(text)}(?=[ \t\r]*(?:$|{_MARK}))"


def _joined(before: str, after: str, was_whole: bool) -> str:
    """Return the user's text from both sides of a stretch of ours."""
    if not was_whole:
        return _PARAGRAPH_BREAK.join(filter(None, (before.rstrip(), after.lstrip())))
    # Only the break that we put in is taken out, so that their text is again just as it was.
    if before:
        return re.sub(rf"{_ANY_PARAGRAPH_BREAK}\Z", "", before) + after
    return re.sub(rf"\A{_ANY_PARAGRAPH_BREAK}", "", after)


def _checksum(line: str) -> str:
    return f"{zlib.crc32(line.strip().encode(errors='replace')):08x}"
