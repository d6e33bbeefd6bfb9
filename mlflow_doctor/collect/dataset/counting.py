"""The counts, from a table of fingerprints."""

from typing import Any

from mlflow_doctor.collect.dataset.fingerprints import GAPS_PER_MASK, mask_names
from mlflow_doctor.collect.dataset.scanning import Scanned
from mlflow_doctor.core.evidence.data import Conflicts, DatasetProfile, Duplicates, Gap, LabelClass, Overlap

EXAMPLES = 3
MOST_CLASSES = 1000
_MOST_COLUMNS_WITH_ROWS = 20
_ROWS_PER_PASS = 250_000
_MOST_PASSES = 16


def profile(connection: Any, data: Scanned, held_out: bool, keep_cells: bool) -> DatasetProfile:
    plan = data.plan
    _find_repeated_inputs(connection, data)
    classes = _classes(connection, data, keep_cells)
    # A label that the user named is compared even if it has too many values to list.
    has_label = classes is not None or (plan.label_from == "user" and plan.label and plan.label.can_be_classes)
    found = DatasetProfile(
        name=data.name,
        rows=data.rows,
        held_out=held_out,
        label=plan.label.name if plan.label else None,
        label_from=plan.label_from,
        inputs=[column.name for column in plan.inputs],
        inputs_from=plan.inputs_from,
        ignored=[column.name for column in plan.ids],
        repeats_expected=plan.repeats_expected(data.rows),
        duplicates=_duplicates(connection, data),
        missing=_missing(connection, data),
        without_input=_gap(connection, data, "input IS NULL"),
        conflicts=_conflicts(connection, data) if has_label else None,
        classes=classes,
    )
    connection.execute("DROP TABLE repeated")
    return found


def _find_repeated_inputs(connection: Any, data: Scanned) -> None:
    """Duplicates and conflicts are both among these rows, which are few. A share at a time keeps memory low."""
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


def _count(connection: Any, query: str) -> int:
    return connection.execute(f"SELECT count(*) FROM ({query})").fetchone()[0]


def _names(data: Scanned, rowids: Any) -> list[str]:
    return [data.row_name(rowid) for rowid in rowids]


def _duplicates(connection: Any, data: Scanned) -> Duplicates:
    rows = _count(connection, "FROM repeated")
    exact, loose = (rows - _count(connection, f"SELECT DISTINCT {key} FROM repeated") for key in ("exact", "loose"))
    groups = connection.execute(
        f"SELECT loose FROM repeated GROUP BY loose HAVING count(*) > 1 ORDER BY min(position) LIMIT {EXAMPLES}"
    ).fetchall()
    query = f"SELECT position FROM repeated WHERE loose = ? ORDER BY position LIMIT {EXAMPLES}"
    examples = [_names(data, (row for (row,) in connection.execute(query, group).fetchall())) for group in groups]
    return Duplicates(exact=exact, near=loose - exact, examples=examples)


def _conflicts(connection: Any, data: Scanned) -> Conflicts:
    groups = """
        SELECT count(*) AS size, min(first) AS first, max(first) AS other, sum(copies) AS copies FROM (
            SELECT input, min(position) AS first, count(*) AS copies FROM repeated
            WHERE input IS NOT NULL AND label IS NOT NULL GROUP BY input, lower(label)
        ) GROUP BY input HAVING size > 1"""
    inputs, rows = connection.execute(f"SELECT count(*), coalesce(sum(copies), 0) FROM ({groups})").fetchone()
    pairs = connection.execute(f"SELECT first, other FROM ({groups}) ORDER BY first LIMIT {EXAMPLES}").fetchall()
    return Conflicts(inputs=inputs, rows=rows, examples=[_names(data, pair) for pair in pairs])


def _gap(connection: Any, data: Scanned, condition: str, count: int | None = None) -> Gap:
    rows = f"SELECT rowid FROM {data.table} WHERE {condition}"
    count = _count(connection, rows) if count is None else count
    first = connection.execute(f"{rows} ORDER BY rowid LIMIT {EXAMPLES}").fetchall() if count else []
    return Gap(count=count, rows=_names(data, (row for (row,) in first)))


def _missing(connection: Any, data: Scanned) -> dict[str, Gap]:
    masks, plan = mask_names(data.plan), data.plan
    tests = {
        column: f"{masks[index // GAPS_PER_MASK]} & {1 << index % GAPS_PER_MASK} <> 0"
        for index, column in enumerate(plan.columns)
        if column in plan.compared and column not in data.absent
    }
    counts = connection.execute(
        f"SELECT {', '.join(f'count_if({test})' for test in tests.values())} FROM {data.table} "
        f"WHERE {' OR '.join(f'{mask} <> 0' for mask in masks)}"
    ).fetchone()
    found = sorted(
        ((count, column) for count, column in zip(counts, tests, strict=True) if count), key=lambda each: -each[0]
    )
    return {
        column.name: _gap(connection, data, tests[column], count)
        if rank < _MOST_COLUMNS_WITH_ROWS or column is plan.label
        else Gap(count=count, rows=[])
        for rank, (count, column) in enumerate(found)
    }


def _classes(connection: Any, data: Scanned, keep_cells: bool) -> list[LabelClass] | None:
    rows = connection.execute(
        f"""SELECT arg_min(label, first), sum(copies) AS size, min(first) AS first FROM (
                SELECT label, count(*) AS copies, min(rowid) AS first FROM {data.table}
                WHERE label IS NOT NULL GROUP BY label
            ) GROUP BY lower(label) ORDER BY size DESC, first LIMIT {MOST_CLASSES + 1}"""
    ).fetchall()
    is_number = bool(data.plan.label and data.plan.label.is_number)
    # Whole numbers with a long tail of rare values are a count or a price.
    is_measurement = is_number and len(rows) > 20 and not _are_class_numbers([name for name, _, _ in rows])
    if not rows or len(rows) > min(MOST_CLASSES, max(20, data.rows / 3)) or is_measurement:
        return None
    return [
        LabelClass(name=name if keep_cells else None, count=count, first_row=data.row_name(first))
        for name, count, first in rows
    ]


def _are_class_numbers(names: list[str]) -> bool:
    return all(name.isdecimal() and int(name) <= len(names) for name in names)


def overlap(connection: Any, train: Scanned, held_out: Scanned) -> Overlap:
    connection.execute(
        f"""CREATE OR REPLACE TABLE shared AS
            SELECT rowid AS position, input FROM {held_out.table} SEMI JOIN {train.table} USING (input)"""
    )
    first = connection.execute(f"SELECT position, input FROM shared ORDER BY position LIMIT {EXAMPLES}").fetchall()
    twin = f"SELECT min(rowid) FROM {train.table} WHERE input = ?"
    return Overlap(
        train=train.name,
        held_out=held_out.name,
        rows=held_out.rows,
        shared=_count(connection, "FROM shared"),
        examples=[
            [held_out.row_name(position), train.row_name(connection.execute(twin, [key]).fetchone()[0])]
            for position, key in first
        ],
        repeats_expected=train.plan.repeats_expected(train.rows),
    )
