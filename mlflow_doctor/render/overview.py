"""The overview of a scan, for a terminal and as Markdown."""

from __future__ import annotations

from collections.abc import Sequence
from urllib.parse import quote

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from mlflow_doctor.analysis.overview import MOST_ROWS, Listing, Outcome, Overview, Row
from mlflow_doctor.core.text import counted, printable
from mlflow_doctor.render.markdown import escape
from mlflow_doctor.render.terminal import STATUS_STYLES

_FEW_ROWS = 5
"""The runs that are named for each concern, without --verbose."""
_WIDE = 160
"""With this many columns, each run has one line that stands by itself, with its whole id and its finding."""
_SHORT_ID = 8
_NARROWEST_COLUMN = 6
_LONGEST_NAME = 60
_SHARES = (2, 1, 1)
"""How the run, its owner and its experiment share a line that is too short. The later columns are never shortened."""
_GAP = "  "


def print_overview(console: Console, overview: Overview, unread: int = 0, verbose: bool = False) -> None:
    """Print the runs by concern, worst first, then what they say together, and last the counts."""
    if not overview.total:
        console.print(_without_runs(overview, unread))
        return
    listings = _listings(overview, verbose)
    if listings:
        _print_listings(console, overview, listings, verbose)
    conclusions = overview.conclusions(verbose)
    for line in conclusions:
        _print_wrapped(console, line, first="", later=_GAP)
    if conclusions and listings:
        console.print()
    _print_wrapped(console, _counts(overview, unread), first="", later=_GAP, style="bold")
    if overview.rules:
        console.print("`mlflow-doctor show ID` tells why, and what to change.", style="dim")


def as_markdown(overview: Overview, unread: int = 0, verbose: bool = False) -> str:
    """Return the overview for a pull request or a chat. It has lists, since many chats do not draw tables."""
    if not overview.total:
        return f"**mlflow-doctor:** {_without_runs(overview, unread)}\n"
    blocks = [f"**mlflow-doctor: {_counts(overview, unread)}**"]
    for listing in _listings(overview, verbose):
        rows = _rows(listing, verbose)
        lines = [_bullet(row, overview.time_zone) for row in rows]
        if listing.count > len(rows):
            lines.append(f"- and {listing.count - len(rows):,} more")
        blocks += [f"**{escape(_title(listing))}**, {counted(listing.count, 'run')}", "\n".join(lines)]
    blocks += [f"{escape(line)}." for line in overview.conclusions(verbose)]
    return "\n\n".join(blocks) + "\n"


def _without_runs(overview: Overview, unread: int) -> str:
    if unread:
        return "No run could be read."
    return f"No runs match{overview.period}."


def _counts(overview: Overview, unread: int) -> str:
    line = f"{counted(overview.total, 'run')}{overview.period}: {overview.counts}"
    if unread:
        line += f"; {counted(unread, 'error')}"
    return line


def _listings(overview: Overview, verbose: bool) -> list[Listing]:
    if verbose or overview.has_few_others:
        return overview.concerns() + overview.others()
    return overview.concerns()


def _rows(listing: Listing, verbose: bool) -> list[Row]:
    if verbose or listing.count == _FEW_ROWS + 1:  # "And 1 more" would take the same room.
        return listing.rows
    return listing.rows[:_FEW_ROWS]


def _title(listing: Listing) -> str:
    return f"{listing.level.upper()} {listing.rule}".rstrip()


def _bullet(row: Row, time_zone: str) -> str:
    run = row.run
    name = f"**{escape(run.trial.title)}** ({escape(run.trial.run_id[:_SHORT_ID])})"
    if run.url:
        name = f"[{escape(run.trial.title)}]({quote(run.url, safe=':/?#=&%[]')})"
    facts = filter(None, (run.origin.owner, run.origin.experiment, f"{run.origin.started} {time_zone}", run.state))
    return f"- {' · '.join([name, *map(escape, facts)])}: {escape(row.text)}"


def _print_listings(console: Console, overview: Overview, listings: Sequence[Listing], verbose: bool) -> None:
    is_wide = console.width >= _WIDE
    runs = [row.run for listing in listings for row in _rows(listing, verbose)]
    headings = ["run", "owner", "experiment", f"started {overview.time_zone}", "id", ""]
    widths = _widths([headings, *(_cells(run, is_wide) for run in runs)], console.width)
    console.print(_line(headings, widths).rstrip(), style="dim", soft_wrap=True)
    for listing in listings:
        title = (printable(_title(listing)), STATUS_STYLES[listing.status])
        console.print(Text.assemble(title, f", {counted(listing.count, 'run')}"))
        rows = _rows(listing, verbose)
        for row in rows:
            line = _line(_cells(row.run, is_wide), widths)
            if is_wide:
                finding = ": ".join(filter(None, (listing.rule, row.text)))
                console.print(line + _GAP + printable(finding), soft_wrap=True)
                continue
            console.print(line.rstrip(), soft_wrap=True)
            # One run's words show what a rule means. Each reason for accepting is a user's own.
            if verbose or listing.level == "accepted" or (row is rows[0] and row.run.concerns):
                _print_wrapped(console, row.text, first=2 * _GAP, later=2 * _GAP, style="dim")
        if listing.count > len(rows):
            console.print(f"{_GAP}and {listing.count - len(rows):,} more{_where_to_find(listing)}", style="dim")
    console.print()


def _where_to_find(listing: Listing) -> str:
    if listing.count > MOST_ROWS:
        return ", which --format json lists"
    return ", which --verbose lists"


def _cells(run: Outcome, is_wide: bool) -> list[str]:
    run_id = run.trial.run_id
    owner = run.origin.owner
    if not is_wide:
        run_id = run_id[:_SHORT_ID]
        owner = owner.partition("@")[0]
    cells = (run.trial.name, owner, run.origin.experiment, run.origin.started, run_id, run.state)
    return [printable(cell) for cell in cells]


def _widths(lines: Sequence[Sequence[str]], room: int) -> list[int]:
    """Return the width of each column. Whichever is furthest over its share gives way until a line fits."""
    widths = [min(max(map(cell_len, column)), _LONGEST_NAME) for column in zip(*lines, strict=True)]
    while sum(len(_GAP) + width for width in widths if width) > room:
        widest = max(range(len(_SHARES)), key=lambda column: widths[column] / _SHARES[column])
        if widths[widest] <= _NARROWEST_COLUMN:
            break
        widths[widest] -= 1
    return widths


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    return "".join(_GAP + _fitted(cell, width) for cell, width in zip(cells, widths, strict=True) if width)


def _fitted(text: str, width: int) -> str:
    """Return the text in just this width. It loses its middle, since names often differ only at their ends."""
    if cell_len(text) <= width:
        return set_cell_size(text, width)
    end = set_cell_size(text[::-1], width // 2)[::-1]
    return set_cell_size(text, width - width // 2 - 1) + "…" + end


def _print_wrapped(console: Console, text: str, first: str, later: str, style: str = "") -> None:
    """Print a sentence, with these indents for its first line and for later ones."""
    indent = first
    for line in Text(printable(text)).wrap(console, max(1, console.width - len(later))):
        console.print(indent + line.plain.rstrip(), style=style, soft_wrap=True)
        indent = later
