"""Writes the listing: the user's own lines that ran, with what each made.

It covers three steps and an evaluation, in DataLoader workers and other ranks too. What is installed as a package
counts as a library, and is left out. Past its limit of lines it keeps what lies nearest to the loss, and names the
rest.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mlflow_doctor.core.report import Report
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.text import counted, listed
from mlflow_doctor.dry_run.review.annotations import annotation
from mlflow_doctor.dry_run.review.code import File, files_of, names_in
from mlflow_doctor.dry_run.review.facts import Facts
from mlflow_doctor.dry_run.review.privacy import Known, shown_lines
from mlflow_doctor.dry_run.review.selection import Excerpt, select
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trace.statements import Statement

TITLE = "# The code that ran, listed by mlflow-doctor"
MOST_LINES = 2700
"""The most lines of code and its headings. With the facts, a listing then stays under 3,000 lines."""
_KEY = """\
Each line has its number. Imports, comments and branches that were not taken are left out. After `#>` stands what the
statement made in its first three runs: the type, the shape and the range, rounded outwards. A number is given only if
it is a loss, a size or a setting. Lines marked `not run` come later, or evaluate, save or resume."""
_CLAUSES = {"orelse": ("else", "elif"), "finalbody": ("finally",)}
_MOST_NAMES_LEFT_OUT = 12
_LINES_AROUND_A_FILE = 5


@dataclass
class ListedStatement:
    """A statement as the listing shows it."""

    file: File
    statement: Statement
    lines: list[str]


@dataclass
class Listing:
    """The text, and what a reply may refer to."""

    text: str = ""
    statements: dict[tuple[str, int], ListedStatement] = field(default_factory=dict)
    """The listed statements, by the name of the file and the number of any of their lines."""


def write_listing(
    trace: Trace, command: Sequence[str], checked: Report | None, earlier_run: Report | None, most_lines: int
) -> Listing:
    files = files_of(trace)
    kept, left_out = _within(most_lines, select(files, trace))
    known = _known(trace, command, kept)
    read = {name for excerpt in kept for statement in excerpt.statements for name in names_in(statement)}

    listing = Listing()
    parts = [TITLE]
    for title, lines in Facts(command, trace, known, read, checked, earlier_run).sections().items():
        text = known.without_secret_settings(without_secrets("\n".join(lines)))
        parts += [f"## {title}", _fenced(text, "text")]
    parts += ["## Code", _KEY]
    ranks = {role.rank for role, execution in trace.executions if not execution.is_at_import}
    for file in files:
        excerpts = [each for each in kept if each.function.file is file]
        if excerpts:
            lines = list(_FileLister(file, excerpts, ranks, known, listing).lines())
            parts += [f"### {without_secrets(file.name)}", _fenced("\n".join(lines), "python")]
    if left_out:
        parts += [f"## Left out, to stay within {most_lines:,} lines", _fenced(_names_of(left_out), "text")]
    listing.text = "\n\n".join(parts) + "\n"
    return listing


def _within(most_lines: int, excerpts: list[Excerpt]) -> tuple[list[Excerpt], list[Excerpt]]:
    kept: list[Excerpt] = []
    left_out: list[Excerpt] = []
    files: set[File] = set()
    room = most_lines
    for excerpt in excerpts:
        length = excerpt.length + 1
        if files and excerpt.function.file not in files:
            length += _LINES_AROUND_A_FILE
        if length <= room:
            kept.append(excerpt)
            files.add(excerpt.function.file)
            room -= length
        else:
            left_out.append(excerpt)
    return kept, left_out


def _known(trace: Trace, command: Sequence[str], excerpts: list[Excerpt]) -> Known:
    """Return what the user wrote: the command, the listed code and the configuration. A JSON file may be data."""
    code = [each.function.file.text for each in excerpts]
    configurations = [
        source.text for path, source in trace.sources.items() if path.endswith((".yaml", ".yml", ".toml"))
    ]
    sizes = {
        size
        for _, each in trace.executions
        for value in each.values
        if value.kind != "str"
        for size in value.shape or ()
    }
    return Known([*command, *dict.fromkeys(code), *configurations], sizes, trace.settings)


class _FileLister:
    def __init__(self, file: File, excerpts: list[Excerpt], ranks: set[int], known: Known, listing: Listing) -> None:
        self._file = file
        self._ranks = ranks
        self._known = known
        self._listing = listing
        self._not_run = {each for excerpt in excerpts for each in excerpt.not_run}
        chosen = [each for excerpt in excerpts for each in excerpt.statements]
        self._statements = {*chosen, *(outer for each in chosen for outer in each.ancestors())}

    def lines(self) -> Iterator[str]:
        rows: dict[int, str] = {}
        for statement in sorted(self._statements, key=lambda each: each.first):
            shown = shown_lines(statement, self._file.lines, self._known)
            for number, text in enumerate(shown, statement.first):
                rows[number] = text.rstrip()
                self._listing.statements[self._file.name, number] = ListedStatement(self._file, statement, shown)
            note = self._note(statement)
            if note:
                rows[statement.first + len(shown) - 1] += f"  #> {note}"
            clause = self._clause_before(statement)
            if clause:
                rows.setdefault(clause, self._file.lines[clause - 1].partition("#")[0].rstrip())
        width = len(str(max(rows)))
        yield from (f"{number:>{width}}  {text}" for number, text in sorted(rows.items()) if text.strip())

    def _note(self, statement: Statement) -> str:
        if statement in self._not_run:
            return "not run"
        seen = self._file.seen(statement)
        if not seen or isinstance(statement.node, ast.ClassDef):
            return ""
        return annotation(statement, seen, self._ranks, self._known)

    def _clause_before(self, statement: Statement) -> int | None:
        """Return the line of the `else` or `finally` that the statement stands under, which is no statement itself."""
        if statement.parent is None or statement.block not in _CLAUSES:
            return None
        first = getattr(statement.parent.node, statement.block)[0]
        for number in range(first.lineno, statement.parent.last, -1):
            if self._file.lines[number - 1].lstrip().startswith(_CLAUSES[statement.block]):
                return number
        return None


def _fenced(text: str, language: str) -> str:
    """Use a fence that is longer than any run of backticks in the text."""
    fence = "`" * max([3, *(len(each) + 1 for each in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _names_of(excerpts: list[Excerpt]) -> str:
    lengths: Counter[str] = Counter()
    names: dict[str, list[str]] = {}
    for each in excerpts:
        lengths[each.function.file.name] += each.length
        names.setdefault(each.function.file.name, []).append(each.function.name)
    rows = [f"{file}, {counted(length, 'line')}: {listed(names[file], 6)}" for file, length in lengths.most_common()]
    if len(rows) > _MOST_NAMES_LEFT_OUT:
        rows[_MOST_NAMES_LEFT_OUT:] = [f"and {counted(len(rows) - _MOST_NAMES_LEFT_OUT, 'more file')}"]
    return "\n".join(rows)
