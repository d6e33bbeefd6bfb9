"""Writes a plain copy of a file that DuckDB refuses as it was saved, or names the line that is wrong."""

import csv
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from mlflow_doctor.collect.dataset.margins import Row, as_row
from mlflow_doctor.collect.dialect import Dialect
from mlflow_doctor.collect.files import open_text
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.text import counted

_FENCE = "```"


class Untidy(Exception):
    """Raised by a source that knows that it needs tidying."""


def _new_file(scratch: Path) -> IO[str]:
    return tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="", dir=scratch, delete=False)


def delimited(path: Path, dialect: Dialect, width: int, margins: Sequence[Row], scratch: Path) -> Path:
    """Return the path of a copy with commas, quotes, a header of numbers and `width` cells in each row.

    The `margins` may have fewer cells, as a row of totals often does.
    """
    try:
        return _delimited(path, dialect, width, margins, scratch, quoted=True)
    except InputError:
        if dialect.separator != "\t":
            raise
        # In many TSV files a quote is just a character.
        return _delimited(path, dialect, width, margins, scratch, quoted=False)


def _delimited(path: Path, dialect: Dialect, width: int, margins: Sequence[Row], scratch: Path, quoted: bool) -> Path:
    with open_text(path) as file, _new_file(scratch) as copy:
        lines_before_data = [file.readline() for _ in range(dialect.lines_before_data)]
        header = lines_before_data[-1]
        rows = csv.reader(
            (line.replace("\0", "") for line in file),
            delimiter=dialect.separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=f"{dialect.separator} " in header,
            strict=True,
        )
        writer = csv.writer(copy, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow(range(width))
        line = dialect.lines_before_data + 1
        try:
            for row in rows:
                is_short_margin = len(row) < width and as_row(row, width) in margins
                is_data = any(map(str.strip, row)) and row != [_FENCE] and not is_short_margin
                if is_data:
                    if len(row) < width or any(map(str.strip, row[width:])):
                        raise InputError(
                            f"{path} is ragged: line {line:,} has {counted(len(row), 'cell')}, and the header has "
                            f"{width}. Give each row as many, and quote cells that hold {dialect.separator!r}."
                        )
                    writer.writerow(row[:width])
                line = dialect.lines_before_data + rows.line_num + 1
        except csv.Error as error:
            raise InputError(f"Line {line:,} of {path} has {_problem(error)}.") from error
    return Path(copy.name)


def _problem(error: csv.Error) -> str:
    unclosed = "a quote that is not closed properly"
    if "field limit" in str(error):
        return f"a cell of over {csv.field_size_limit():,} characters (save it as Parquet), or {unclosed}"
    return unclosed


def json_records(path: Path, is_array: bool, scratch: Path) -> Path:
    """Return the path of a copy in plain UTF-8. That of JSON Lines has no remarks, and no commas after its records."""
    with open_text(path) as file, _new_file(scratch) as copy:
        if is_array:
            shutil.copyfileobj(file, copy)
        for number, line in enumerate(file, 1):
            text = line.strip().removesuffix(",")
            if text and not text.startswith((_FENCE, "//")):
                _check_record(text, number, path)
                copy.write(f"{text}\n")
    return Path(copy.name)


def _check_record(text: str, number: int, path: Path) -> None:
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"Line {number:,} of {path} is not valid JSON: {error.msg}. Each line holds one object."
        ) from error
    except RecursionError:
        raise InputError(f"Line {number:,} of {path} is nested too deeply.") from None
    if not isinstance(record, dict):
        raise InputError(f"Line {number:,} of {path} is not a JSON object. Each line holds one.")
