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
_MOST_TITLE_LINES = 2


def is_json(head: str) -> bool:
    return bool(_DOCUMENT_START.search(head)) or head.lstrip().startswith(("{", "[[", "[]"))


def is_only_json(head: str) -> bool:
    """Console output may also hold some JSON, such as its settings."""
    lines = [line for line in head.split("\n") if line.strip()]
    if 2 * sum(map(bool, map(_RECORD_LINE.match, lines))) > len(lines):
        return True
    start = _DOCUMENT_START.search(head)
    if start is None or head.count("\n", 0, start.start()) > _MOST_TITLE_LINES:
        return False
    try:
        rest = head[DECODER.raw_decode(head, start.start(1))[1] :].strip()
    except (ValueError, RecursionError):
        return True
    return rest.count("\n") < _MOST_TITLE_LINES or all(line.lstrip()[:1] in '{}[]"' for line in rest.split("\n"))


def read_json(path: Path, head: str) -> tuple[Table, dict[str, str]]:
    """The records, and the params that the file holds beside them."""
    table = Table(path)
    start = _DOCUMENT_START.search(head)
    if start is None:
        raise InputError(f"{path} holds no JSON records. Each is an object, with its names in double quotes.")
    try:
        is_one_line = "\n" not in head[start.start() :].strip()
        if _RECORD_LINE.match(head, start.start()) and not is_one_line and not _HISTORY_START.search(head):
            _read_lines(table)
            return table, {}
        return table, _read_document(table, start.start(1))
    except RecursionError:
        raise InputError(f"{path} is nested more than {limits.DEEPEST_NESTING} levels deep, the limit.") from None


def _read_lines(table: Table) -> None:
    unreadable: list[int] = []
    seen, last_line = 0, ""
    with open_text(table.path) as file:
        while lines := file.readlines(1 << 15):
            try:
                records = DECODER.decode(f"[{','.join(lines)}]")  # one call for many lines is twice as quick
            except ValueError:
                records = None
            if records is None or set(map(type, records)) != {dict}:
                records = list(_one_by_one(lines, seen + 1, unreadable))
            table.add_records(records)
            seen, last_line = seen + len(lines), lines[-1]
    if unreadable and unreadable[-1] == seen and last_line.lstrip().startswith("{") and last_line[-1] != "\n":
        unreadable.pop()
        table.notes.append("The last line was cut off, and was left out.")
    if unreadable:
        table.notes.append(
            f"Left out {counted(len(unreadable), 'line')} with no valid JSON record, from line {unreadable[0]}."
        )


def _one_by_one(lines: list[str], first: int, unreadable: list[int]) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(lines, first):
        if text := line.strip("\0 \t\n,"):
            try:
                record = DECODER.decode(text)
            except ValueError:
                record = None
            if isinstance(record, dict):
                yield record
            else:
                unreadable.append(number)


def _read_document(table: Table, start: int) -> dict[str, str]:
    limits.check_size(table.path, limits.LARGEST_JSON_DOCUMENT)
    with open_text(table.path) as file:
        text = file.read()
    try:
        document, end = DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        _salvage(table, text, start, error)
        return {}
    if isinstance(document, dict) and _NEXT_RECORD.match(text, end):  # indented records, one after another
        table.add_records(_records_from(text, start))
        return {}
    if isinstance(document, dict) and isinstance(document.get("history"), dict | list):
        document = document["history"]
    if isinstance(document, list):
        table.add_records(record for record in document if isinstance(record, dict))
        return {}
    if isinstance(history := document.get("log_history"), list):
        table.add_records(record for record in history if isinstance(record, dict))
        return as_params(document)
    lists = {name: values for name, values in document.items() if isinstance(values, list) and len(values) > 1}
    table.add_records(_rows_of(lists) if lists else [document])
    return {}


def _rows_of(lists: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """As in Keras's `history.history`. A shorter list, such as a loss per epoch, is spread over the longest."""
    length = max(map(len, lists.values()))
    by_gap: dict[int, list[str]] = {}
    for name, values in lists.items():
        by_gap.setdefault(length // len(values), []).append(name)
    # Only the cells that hold something are made. Padding each list would take memory for lists times rows.
    for row in range(length):
        record: dict[str, Any] = {}
        for gap, names in by_gap.items():
            position, rest = divmod(row + 1, gap)
            if not rest:
                record |= {name: lists[name][position - 1] for name in names if position <= len(lists[name])}
        yield record


def _salvage(table: Table, text: str, start: int, error: json.JSONDecodeError) -> None:
    """Reads the whole records of a document that was cut off or is damaged."""
    if history := _HISTORY_START.search(text):
        table.add_records(_records_from(text, history.end()))
    elif text[start] == "[":
        table.add_records(_records_from(text, start + 1))
    is_cut = "\n" not in text[error.pos :].strip() and not text[error.pos :].rstrip().endswith(("}", "]"))
    problem = "was cut off" if is_cut else f"is not valid JSON at line {error.lineno} ({error.msg})"
    if not table.length:
        raise InputError(f"{table.path} {problem}, and has no whole record before that.")
    table.notes.append(f"The file {problem}. Read the {counted(table.length, 'record')} before that.")


def _records_from(text: str, position: int) -> Iterator[dict[str, Any]]:
    while gap := _NEXT_RECORD.match(text, position):
        try:
            record, position = DECODER.raw_decode(text, gap.end())
        except ValueError:
            return
        yield record
