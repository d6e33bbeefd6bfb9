"""JSON Lines, the Trainer's `trainer_state.json`, an array of records, and an object of lists."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlflow_doctor.collect.files import open_text
from mlflow_doctor.collect.logs import limits
from mlflow_doctor.collect.logs.params import as_params
from mlflow_doctor.collect.logs.table import Table
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.text import counted

DECODER = json.JSONDecoder(parse_int=float)
"""One type of number keeps `Table.add_records` quick, and an integer of any length cannot overflow."""

_RECORD_LINE = re.compile(r'^[ \t]*\{[ \t]*".*\}[ \t,]*$', re.MULTILINE)
_DOCUMENT_START = re.compile(r'^[ \t]*(\{\s*"|\[\s*\{)', re.MULTILINE)
_HISTORY_START = re.compile(r'"log_history"\s*:\s*\[')
_NEXT_RECORD = re.compile(r"[\s,]*(?=\{)")
_BAD_LOSS = re.compile(r"""loss\w{0,40}["']\s*:\s*-?(nan|inf)""", re.IGNORECASE)
"""A line that was formatted by hand has Python's `nan`, which JSON lacks."""
_MOST_TITLE_LINES = 2
_BATCH_CHARACTERS = 1 << 15

_Record = dict[str, object]


def is_json(head: str) -> bool:
    """Return whether a text begins as JSON, or has a line that does."""
    return bool(_DOCUMENT_START.search(head)) or head.lstrip().startswith(("{", "[[", "[]"))


def is_only_json(head: str) -> bool:
    """Return whether a text is JSON and little else. Console output may also hold some JSON, such as its settings."""
    lines = [line for line in head.split("\n") if line.strip()]
    records = [line for line in lines if _RECORD_LINE.match(line)]
    if 2 * len(records) > len(lines):
        return True
    start = _DOCUMENT_START.search(head)
    if start is None or head.count("\n", 0, start.start()) > _MOST_TITLE_LINES:
        return False
    try:
        _, end = DECODER.raw_decode(head, start.start(1))
    except (ValueError, RecursionError):
        return True
    rest = head[end:].strip()
    return rest.count("\n") < _MOST_TITLE_LINES or all(line.lstrip()[:1] in '{}[]"' for line in rest.split("\n"))


def read_json(path: Path, head: str) -> tuple[Table, dict[str, str]]:
    """Return the records of a file, and the params that it holds beside them."""
    table = Table(path)
    start = _DOCUMENT_START.search(head)
    if start is None:
        raise InputError(f"{path} holds no JSON records. Each is an object, with its names in double quotes.")
    try:
        if _is_json_lines(head, start.start()):
            _read_lines(table)
            return table, {}
        params = _read_document(table, start.start(1))
    except RecursionError:
        raise InputError(f"{path} is nested more than {limits.DEEPEST_NESTING} levels deep, the limit.") from None
    return table, params


def _is_json_lines(head: str, start: int) -> bool:
    has_several_lines = "\n" in head[start:].strip()
    return has_several_lines and bool(_RECORD_LINE.match(head, start)) and not _HISTORY_START.search(head)


def _read_lines(table: Table) -> None:
    unreadable: list[int] = []
    with_loss: list[int] = []
    seen = 0
    last_line = ""
    with open_text(table.path) as file:
        while lines := file.readlines(_BATCH_CHARACTERS):
            records = _all_at_once(lines)
            if records is None:
                before = len(unreadable)
                records = list(_one_by_one(lines, seen + 1, unreadable))
                with_loss += [each for each in unreadable[before:] if _BAD_LOSS.search(lines[each - seen - 1])]
            table.add_records(records)
            seen += len(lines)
            last_line = lines[-1]
    ends_inside_record = last_line.lstrip().startswith("{") and not last_line.endswith("\n")
    if ends_inside_record and unreadable and unreadable[-1] == seen:
        unreadable.pop()
        table.notes.append("The last line was cut off, and was left out.")
    if unreadable:
        table.notes.append(
            f"Left out {counted(len(unreadable), 'line')} with no valid JSON record, from line {unreadable[0]}."
        )
    if with_loss:
        table.unread.append(f"line {with_loss[0]:,} is not valid JSON, and seems to hold a loss that is not finite")


def _all_at_once(lines: list[str]) -> list[_Record] | None:
    """Return the records, if every line is one. One call for many lines is twice as quick."""
    try:
        records = DECODER.decode(f"[{','.join(lines)}]")
    except ValueError:
        return None
    if set(map(type, records)) != {dict}:
        return None
    return records


def _one_by_one(lines: list[str], first: int, unreadable: list[int]) -> Iterator[_Record]:
    """Yield the records, and add the numbers of the other lines to `unreadable`."""
    for number, line in enumerate(lines, first):
        text = line.strip("\0 \t\n,")
        if not text:
            continue
        try:
            record = DECODER.decode(text)
        except ValueError:
            record = None
        if isinstance(record, dict):
            yield record
        else:
            unreadable.append(number)


def _read_document(table: Table, start: int) -> dict[str, str]:
    """Add the records of a document to the table, and return the params that it holds beside them."""
    limits.check_size(table.path, limits.LARGEST_JSON_DOCUMENT)
    with open_text(table.path) as file:
        text = file.read()
    try:
        document, end = DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        _salvage(table, text, start, error)
        return {}
    if isinstance(document, dict) and _NEXT_RECORD.match(text, end):  # Indented records, one after another.
        table.add_records(_records_from(text, start))
        return {}
    if isinstance(document, dict) and isinstance(document.get("history"), dict | list):
        document = document["history"]
    if isinstance(document, list):
        table.add_records(record for record in document if isinstance(record, dict))
        return {}
    history = document.get("log_history")
    if isinstance(history, list):
        table.add_records(record for record in history if isinstance(record, dict))
        return as_params(document)
    lists = {name: values for name, values in document.items() if isinstance(values, list) and len(values) > 1}
    if lists:
        table.add_records(_rows_of(lists))
    else:
        table.add_records([document])
    return {}


def _rows_of(lists: dict[str, list[Any]]) -> Iterator[_Record]:
    """Yield the rows of an object of lists, such as Keras's `history.history`.

    A shorter list, such as a loss per epoch, is spread over the longest.
    """
    length = max(map(len, lists.values()))
    by_gap: dict[int, list[str]] = {}
    for name, values in lists.items():
        by_gap.setdefault(length // len(values), []).append(name)
    # Only the cells that hold something are made. Padding each list would take memory for lists times rows.
    for row in range(length):
        record: _Record = {}
        for gap, names in by_gap.items():
            position, rest = divmod(row + 1, gap)
            if not rest:
                record |= {name: lists[name][position - 1] for name in names if position <= len(lists[name])}
        yield record


def _salvage(table: Table, text: str, start: int, error: json.JSONDecodeError) -> None:
    """Read the whole records of a document that was cut off or is damaged."""
    history = _HISTORY_START.search(text)
    if history:
        table.add_records(_records_from(text, history.end()))
    elif text[start] == "[":
        table.add_records(_records_from(text, start + 1))
    rest = text[error.pos :].strip()
    is_cut = "\n" not in rest and not rest.endswith(("}", "]"))
    if is_cut:
        problem = "was cut off"
    else:
        problem = f"is not valid JSON at line {error.lineno} ({error.msg})"
    if not table.length:
        raise InputError(f"{table.path} {problem}, and has no whole record before that.")
    table.notes.append(f"The file {problem}. Read the {counted(table.length, 'record')} before that.")
    if not is_cut:
        table.unread.append(f"the file {problem}, and was not read beyond that")


def _records_from(text: str, position: int) -> Iterator[_Record]:
    """Yield the records that follow one another from a position, up to the first that is not whole."""
    while gap := _NEXT_RECORD.match(text, position):
        try:
            record, position = DECODER.raw_decode(text, gap.end())
        except ValueError:
            return
        yield record
