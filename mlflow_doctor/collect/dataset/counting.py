"""The counts, from a table of fingerprints."""

from collections.abc import Iterable, Sequence
from typing import Any

from duckdb import DuckDBPyConnection

from mlflow_doctor.collect.dataset.columns import Column, Plan
from mlflow_doctor.collect.dataset.fingerprints import GAPS_PER_MASK, mask_names
from mlflow_doctor.collect.dataset.scanning import Scanned
from mlflow_doctor.core.evidence.data import Conflicts, DatasetProfile, Duplicates, Gap, LabelClass, Overlap

EXAMPLES = 3
MOST_CLASSES = 1000
_FEW_CLASSES = 20
"""A label with no more values than this is one of classes, whatever the values and however few the rows."""
_FEWEST_ROWS_PER_CLASS = 3
_MOST_COLUMNS_WITH_ROWS = 20
_ROWS_PER_PASS = 250_000
_MOST_PASSES = 16


def profile(connection: DuckDBPyConnection, data: Scanned, held_out: bool, keep_cells: bool) -> DatasetProfile:
    """Count the duplicates, gaps, conflicts and classes within one dataset."""
    plan = data.plan
    _find_repeated_inputs(connection, data)
    classes = _classes(connection, data, keep_cells)
    conflicts = None
    # A label that the user named is compared even if it has too many values to list.
    if classes is not None or _has_chosen_classes(plan):
        conflicts = _conflicts(connection, data)
    duplicates = _duplicates(connection, data)
    if classes is not None:
        copied = "SELECT DISTINCT lower(min(label)) FROM repeated GROUP BY loose HAVING count(*) > 1"
        duplicates.classes = _count(connection, copied)
    found = DatasetProfile(
        name=data.name,
        rows=data.rows,
        held_out=held_out,
        label=plan.label_name,
        label_from=plan.label_from,
        inputs=[column.name for column in plan.inputs],
        inputs_from=plan.inputs_from,
        ignored=[column.name for column in plan.ids],
        repeats_expected=plan.repeats_expected(data.rows),
        duplicates=duplicates,
        missing=_missing(connection, data),
        without_input=_without_input(connection, data),
        conflicts=conflicts,
        classes=classes,
    )
    connection.execute("DROP TABLE repeated")
    return found


def _has_chosen_classes(plan: Plan) -> bool:
    return plan.label_from == "user" and plan.label is not None and plan.label.can_be_classes


def _find_repeated_inputs(connection: DuckDBPyConnection, data: Scanned) -> None:
    """Make the table `repeated`, of the rows whose input is repeated or missing.

    Duplicates and conflicts are both among these rows, which are few. A share at a time keeps memory low.
    """
    passes = min(_MOST_PASSES, data.rows // _ROWS_PER_PASS + 1)
    connection.execute("CREATE OR REPLACE TABLE inputs (input UBIGINT)")
    for share in range(passes):
        connection.execute(
            f"""INSERT INTO inputs SELECT input FROM {data.table}
                WHERE (input >> 8) % {passes} = {share} GROUP BY input HAVING count(*) > 1"""
        )
    rows = f"SELECT rowid AS position, input, loose, exact, label FROM {data.table}"
    connection.execute(
        f"""CREATE OR REPLACE TABLE repeated AS
            {rows} SEMI JOIN inputs USING (input) UNION ALL {rows} WHERE input IS NULL"""
    )
    connection.execute("DROP TABLE inputs")


def _only_row(connection: DuckDBPyConnection, query: str, parameters: Sequence[object] = ()) -> tuple[Any, ...]:
    [row] = connection.execute(query, parameters).fetchall()
    return row


def _only_column(connection: DuckDBPyConnection, query: str, parameters: Sequence[object] = ()) -> list[int]:
    return [value for (value,) in connection.execute(query, parameters).fetchall()]


def _count(connection: DuckDBPyConnection, query: str) -> int:
    return _only_row(connection, f"SELECT count(*) FROM ({query})")[0]


def _names(data: Scanned, rowids: Iterable[int]) -> list[str]:
    return [data.row_name(rowid) for rowid in rowids]


def _duplicates(connection: DuckDBPyConnection, data: Scanned) -> Duplicates:
    rows = _count(connection, "FROM repeated")
    exact = rows - _count(connection, "SELECT DISTINCT exact FROM repeated")
    loose = rows - _count(connection, "SELECT DISTINCT loose FROM repeated")
    groups = f"SELECT loose FROM repeated GROUP BY loose HAVING count(*) > 1 ORDER BY min(position) LIMIT {EXAMPLES}"
    members = f"SELECT position FROM repeated WHERE loose = ? ORDER BY position LIMIT {EXAMPLES}"
    examples = []
    for group in _only_column(connection, groups):
        rowids = _only_column(connection, members, [group])
        examples.append(_names(data, rowids))
    return Duplicates(exact=exact, near=loose - exact, examples=examples)


def _conflicts(connection: DuckDBPyConnection, data: Scanned) -> Conflicts:
    groups = """
        SELECT count(*) AS size, min(first) AS first, max(first) AS other, sum(copies) AS copies FROM (
            SELECT input, min(position) AS first, count(*) AS copies FROM repeated
            WHERE input IS NOT NULL AND label IS NOT NULL GROUP BY input, lower(label)
        ) GROUP BY input HAVING size > 1"""
    inputs, rows = _only_row(connection, f"SELECT count(*), coalesce(sum(copies), 0) FROM ({groups})")
    pairs = connection.execute(f"SELECT first, other FROM ({groups}) ORDER BY first LIMIT {EXAMPLES}").fetchall()
    return Conflicts(inputs=inputs, rows=rows, examples=[_names(data, pair) for pair in pairs])


def _first_rows(connection: DuckDBPyConnection, data: Scanned, condition: str) -> list[str]:
    """Return the names of the first few rows that meet a condition."""
    query = f"SELECT rowid FROM {data.table} WHERE {condition} ORDER BY rowid LIMIT {EXAMPLES}"
    return _names(data, _only_column(connection, query))


def _without_input(connection: DuckDBPyConnection, data: Scanned) -> Gap:
    condition = "input IS NULL"
    count = _count(connection, f"SELECT rowid FROM {data.table} WHERE {condition}")
    if not count:
        return Gap(count=0, rows=[])
    return Gap(count=count, rows=_first_rows(connection, data, condition))


def _missing(connection: DuckDBPyConnection, data: Scanned) -> dict[str, Gap]:
    """Return the gaps of each column that has some, the column with most first."""
    conditions = _conditions_of_gaps(data)
    counters = ", ".join(f"count_if({condition})" for condition in conditions.values())
    has_gap = " OR ".join(f"{mask} <> 0" for mask in mask_names(data.plan))
    row = _only_row(connection, f"SELECT {counters} FROM {data.table} WHERE {has_gap}")
    counts = {column: count for column, count in zip(conditions, row, strict=True) if count}

    missing = {}
    for rank, column in enumerate(sorted(counts, key=lambda each: -counts[each])):
        rows: list[str] = []
        if rank < _MOST_COLUMNS_WITH_ROWS or column is data.plan.label:
            rows = _first_rows(connection, data, conditions[column])
        missing[column.name] = Gap(count=counts[column], rows=rows)
    return missing


def _conditions_of_gaps(data: Scanned) -> dict[Column, str]:
    """Return, for each column that is compared, the SQL that tells whether a row lacks it."""
    masks = mask_names(data.plan)
    compared = data.plan.compared
    conditions = {}
    for index, column in enumerate(data.plan.columns):
        if column in compared and column not in data.absent:
            mask, bit = divmod(index, GAPS_PER_MASK)
            conditions[column] = f"{masks[mask]} & {1 << bit} <> 0"
    return conditions


def _classes(connection: DuckDBPyConnection, data: Scanned, keep_cells: bool) -> list[LabelClass] | None:
    """Return the classes of the label, the largest first, or None if its values are no classes."""
    rows = connection.execute(
        f"""SELECT arg_min(label, first), sum(copies) AS size, min(first) AS first FROM (
                SELECT label, count(*) AS copies, min(rowid) AS first FROM {data.table}
                WHERE label IS NOT NULL GROUP BY label
            ) GROUP BY lower(label) ORDER BY size DESC, first LIMIT {MOST_CLASSES + 1}"""
    ).fetchall()
    if not _are_classes([name for name, _, _ in rows], data):
        return None
    return [
        LabelClass(name=name if keep_cells else None, count=count, first_row=data.row_name(first))
        for name, count, first in rows
    ]


def _are_classes(names: list[str], data: Scanned) -> bool:
    if len(names) <= _FEW_CLASSES:
        return bool(names)
    if len(names) > min(MOST_CLASSES, data.rows / _FEWEST_ROWS_PER_CLASS):
        return False
    label = data.plan.label
    if label is None or not label.is_number:
        return True
    # Classes are numbered from 0 or 1. Whole numbers with a long tail of rare values are a count or a price.
    return all(name.isdecimal() and int(name) <= len(names) for name in names)


def overlap(connection: DuckDBPyConnection, train: Scanned, held_out: Scanned) -> Overlap:
    """Count the held-out rows whose input is in the training set."""
    connection.execute(
        f"""CREATE OR REPLACE TABLE shared AS
            SELECT rowid AS position, input FROM {held_out.table} SEMI JOIN {train.table} USING (input)"""
    )
    first = connection.execute(f"SELECT position, input FROM shared ORDER BY position LIMIT {EXAMPLES}").fetchall()
    examples = []
    for position, key in first:
        [twin] = _only_row(connection, f"SELECT min(rowid) FROM {train.table} WHERE input = ?", [key])
        examples.append([held_out.row_name(position), train.row_name(twin)])
    return Overlap(
        train=train.name,
        held_out=held_out.name,
        rows=held_out.rows,
        shared=_count(connection, "FROM shared"),
        examples=examples,
        repeats_expected=train.plan.repeats_expected(train.rows),
    )
