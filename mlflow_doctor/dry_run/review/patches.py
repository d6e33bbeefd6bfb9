"""Turns a proposed fix into the new text of its file, and into a patch."""

from __future__ import annotations

import ast
import difflib
import textwrap
from dataclasses import dataclass

from mlflow_doctor.core.evidence.review import Review, Suspicion
from mlflow_doctor.dry_run.review.listing import Listing
from mlflow_doctor.dry_run.review.replies import squeezed


@dataclass(frozen=True)
class Patch:
    """One file, before and after a fix."""

    path: str
    name: str
    before: str
    after: str

    def as_diff(self) -> list[str]:
        lines = difflib.unified_diff(
            self.before.splitlines(), self.after.splitlines(), f"a/{self.name}", f"b/{self.name}", n=1, lineterm=""
        )
        return list(lines)


def patches_for(review: Review, listing: Listing) -> dict[str, Patch]:
    """Return the patch of each suspicion that has one, by its place."""
    patches = {}
    for suspicion in review.suspicions:
        patch = _patch_for(suspicion, listing)
        if patch is not None:
            patches[suspicion.place] = patch
    return patches


def _patch_for(suspicion: Suspicion, listing: Listing) -> Patch | None:
    """Return None if there is no fix, or if the file would then not be Python."""
    if not suspicion.fix:
        return None
    listed = listing.statements[suspicion.file, suspicion.line]
    lines = listed.file.lines
    first, last = _quoted_lines(suspicion, lines, listed.statement.first, listed.statement.last)
    for replacement in _replacements(suspicion, lines[first - 1 : last]):
        after = "\n".join([*lines[: first - 1], replacement, *lines[last:]])
        if _is_python(after):
            return Patch(listed.file.path, suspicion.file, listed.file.text, after)
    return None


def _quoted_lines(suspicion: Suspicion, lines: list[str], first: int, last: int) -> tuple[int, int]:
    """Return the fewest of the statement's lines that hold the quoted code, the nearest to the line that was named."""
    spans = [(start, end) for start in range(first, last + 1) for end in range(start, last + 1)]
    spans.sort(key=lambda span: (span[1] - span[0], abs(span[0] - suspicion.line)))
    code = squeezed(suspicion.code)
    for start, end in spans:
        if code in squeezed("".join(lines[start - 1 : end])):
            return start, end
    return suspicion.line, suspicion.line


def _replacements(suspicion: Suspicion, quoted: list[str]) -> list[str]:
    """Return the ways to read the fix, the likeliest first. Models differ in how they indent its later lines."""
    old = "\n".join(quoted)
    indentation = old[: len(old) - len(old.lstrip())]
    whole_lines = [textwrap.indent(textwrap.dedent(suspicion.fix), indentation), indentation + suspicion.fix.lstrip()]
    is_a_part = squeezed(suspicion.code) != squeezed(old.partition("  #")[0]) and suspicion.code in old
    if not is_a_part:
        return whole_lines
    before_quote = squeezed(old.partition(suspicion.code)[0])
    repeats_beginning = squeezed(suspicion.fix).startswith(before_quote or "\0")
    if not repeats_beginning:
        return [old.replace(suspicion.code, suspicion.fix.strip(), 1), *whole_lines]
    return whole_lines


def _is_python(text: str) -> bool:
    try:
        ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True
