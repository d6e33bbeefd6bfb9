"""Writes a plain copy of a file that DuckDB refuses as it was saved, or names the line that is wrong."""

import csv
import json
import shutil
import tempfile
from pathlib import Path
from typing import IO

from mlflow_doctor.collect.dialect import Dialect
from mlflow_doctor.collect.files import open_text
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.text import counted

_FENCE = "```"


class Untidy(Exception):
    """Raised by a source that knows that it needs tidying."""


def _new_file(scratch: Path) -> IO[str]:
    return tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="", dir=scratch, delete=False)


def delimited(path: Path, dialect: Dialect, width: int, scratch: Path) -> Path:
    try:
        return _delimited(path, dialect, width, scratch, quoted=True)
    except InputError:
        if dialect.separator != "\t":
            raise
        return _delimited(path, dialect, width, scratch, quoted=False)  # in many TSV files a quote is just a character


def _delimited(path: Path, dialect: Dialect, width: int, scratch: Path, quoted: bool) -> Path:
    with open_text(path) as file, _new_file(scratch) as copy:
        header = [file.readline() for _ in range(dialect.lines_before_data)][-1]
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
                if any(map(str.strip, row)) and row != [_FENCE]:
                    if len(row) < width or any(map(str.strip, row[width:])):
                        raise InputError(
                            f"{path} is ragged: line {line:,} has {counted(len(row), 'cell')}, and the header has "
                            f"{width}. Give each row as many, and quote cells that hold {dialect.separator!r}."
                        )
                    writer.writerow(row[:width])
                line = dialect.lines_before_data + rows.line_num + 1
        except csv.Error as error:
            too_long = f"a cell of over {csv.field_size_limit():,} characters (save it as Parquet), or "
            problem = too_long * ("field limit" in str(error)) + "a quote that is not closed properly"
            raise InputError(f"Line {line:,} of {path} has {problem}.") from error
    return Path(copy.name)


def json_records(path: Path, is_array: bool, scratch: Path) -> Path:
    with open_text(path) as file, _new_file(scratch) as copy:
        if is_array:
            shutil.copyfileobj(file, copy)
        for number, line in enumerate(file, 1):
            text = line.strip().removesuffix(",")
            if not text or text.startswith((_FENCE, "//")):
                continue
            try:
                if not isinstance(json.loads(text), dict):
                    raise InputError(f"Line {number:,} of {path} is not a JSON object. Each line holds one.")
            except json.JSONDecodeError as error:
                raise InputError(
                    f"Line {number:,} of {path} is not valid JSON: {error.msg}. Each line holds one object."
                ) from error
            except RecursionError:
                raise InputError(f"Line {number:,} of {path} is nested too deeply.") from None
            copy.write(f"{text}\n")
    return Path(copy.name)
