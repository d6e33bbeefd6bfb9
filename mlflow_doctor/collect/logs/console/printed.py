"""The named numbers in a program's output, whether or not they make up a training."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from mlflow_doctor.collect.logs.console.scanning import Scan


def printed_numbers(path: Path) -> Iterator[tuple[str, float]]:
    """Yield each name with its number. One that is printed only once counts too, as a closing score is."""
    with path.open("rb") as file:
        scan = Scan(file)
    for layout, rows in scan.rows.items():
        if layout.kind == "fields":
            for _order, _line, *values in rows.whole().tolist():
                yield from zip(layout.names, values, strict=True)
