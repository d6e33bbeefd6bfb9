"""The SQL that reduces each row to a few hashes. All counting is done on these, so the text is read only once."""

from collections.abc import Mapping, Sequence

from mlflow_doctor.collect.dataset.columns import Column, Plan

GAPS_PER_MASK = 62
_LONGEST_LABEL = 200
_LONGEST_SAMPLED_TEXT = 200
_FLOAT_BITS = 52
_NO_VALUE = "('', 'nan', 'null', 'n/a', '#n/a')"
_SPACE = r"[\s\x{a0}\x{2000}-\x{200a}\x{202f}\x{3000}]"


def mask_names(plan: Plan) -> list[str]:
    """Return the names of the columns whose bits say which cells a row lacks."""
    return [f"gaps{index}" for index in range(0, len(plan.columns), GAPS_PER_MASK)]


def table_definition(plan: Plan) -> str:
    """Return the columns of a table of fingerprints.

    `input` and `loose` ignore case and spacing, and `exact` does not. `input` is null for a row with no input.
    """
    masks = "".join(f", {name} BIGINT" for name in mask_names(plan))
    return f"(input UBIGINT, loose UBIGINT, exact UBIGINT, label VARCHAR{masks})"


def select(plan: Plan, positions: Mapping[Column, int], source: str, skip_empty_rows: bool) -> str:
    """Return the query that makes the fingerprint of each row of a source.

    `positions` says which of the source's c0, c1... each column is. One that it lacks is missing in each row.
    """
    indices = {column: index for index, column in enumerate(plan.columns)}
    gaps = {column: _is_gap(column, index) for column, index in indices.items()}
    no_input = " AND ".join(gaps[column] for column in plan.inputs)
    label = "NULL"
    if plan.label and plan.label.can_be_classes:
        label = f"CASE WHEN NOT {gaps[plan.label]} THEN {_label(plan.label, indices[plan.label])} END"
    fingerprint = [
        f"CASE WHEN NOT ({no_input}) THEN {_row_hash(plan.inputs, indices, exact=False)} END",
        _row_hash(plan.compared, indices, exact=False),
        _row_hash(plan.compared, indices, exact=True),
        label,
        *_masks(list(gaps.values())),
    ]
    raw = _select_raw(plan, positions, source, skip_empty_rows)
    return f"SELECT {', '.join(fingerprint)} FROM ({_with_plain(indices, raw)})"


def select_sample(
    plan: Plan,
    positions: Mapping[Column, int],
    source: str,
    skip_empty_rows: bool,
    columns: Sequence[Column],
    kept: str,
) -> str:
    """Return the query that gives a hash and these cells for some rows, in their order.

    `kept` is the condition on a row's `position` that chooses them. Cells are evened as for a fingerprint.
    """
    indices = {column: index for index, column in enumerate(plan.columns)}
    raw = _select_raw(plan, positions, source, skip_empty_rows)
    chosen = f"SELECT * FROM (SELECT *, row_number() OVER () AS position FROM ({raw})) WHERE {kept}"
    cells = [f"({_row_hash(plan.compared, indices, exact=True)} >> {64 - _FLOAT_BITS})::DOUBLE"]
    cells += [_sampled(column, indices[column]) for column in columns]
    named = ", ".join(f"{cell} AS cell{place}" for place, cell in enumerate(cells))
    return f"SELECT {named} FROM ({_with_plain(indices, chosen)})"


def _sampled(column: Column, index: int) -> str:
    """Return the SQL for a number or a date as a float, and for any other cell as text. A gap is NaN or empty."""
    if column.is_number:
        return f"coalesce(plain{index}, 'nan'::DOUBLE)"
    if column.is_date:
        return f"coalesce(epoch_us(try_cast(raw{index}::VARCHAR AS TIMESTAMP))::DOUBLE, 'nan'::DOUBLE)"
    return f"CASE WHEN {_is_gap(column, index)} THEN '' ELSE left(plain{index}, {_LONGEST_SAMPLED_TEXT}) END"


def _with_plain(indices: Mapping[Column, int], raw: str) -> str:
    """Return the query that adds plain0, plain1... to the raw cells."""
    plain = [f"{_plain(column, f'raw{index}')} AS plain{index}" for column, index in indices.items()]
    return f"SELECT *, {', '.join(plain)} FROM ({raw})"


def _select_raw(plan: Plan, positions: Mapping[Column, int], source: str, skip_empty_rows: bool) -> str:
    """Return the query that gives the source's cells as raw0, raw1..., in the order of the plan."""
    cells = []
    for index, column in enumerate(plan.columns):
        cell = f"c{positions[column]}" if column in positions else "NULL"
        cells.append(f"{cell} AS raw{index}")
    query = f"SELECT {', '.join(cells)} FROM ({source})"
    if not skip_empty_rows:
        return query
    has_cells = " OR ".join(f"trim(c{position}) <> ''" for position in positions.values())
    return f"{query} WHERE {has_cells}"


def _row_hash(columns: Sequence[Column], indices: Mapping[Column, int], exact: bool) -> str:
    # The columns are sorted, so that their order in a file does not matter.
    in_order = sorted(columns, key=lambda column: column.key)
    cells = [_cell_hash(column, indices[column], exact) for column in in_order]
    return f"hash({', '.join(cells)})"


def _masks(gaps: Sequence[str]) -> list[str]:
    """Return the SQL that packs these conditions into numbers, with a bit for each."""
    masks = []
    for start in range(0, len(gaps), GAPS_PER_MASK):
        bits = [f"({gap}::BIGINT << {bit})" for bit, gap in enumerate(gaps[start : start + GAPS_PER_MASK])]
        masks.append(" + ".join(bits))
    return masks


def _plain(column: Column, cell: str) -> str:
    """Return the SQL for a number as a number, so that 1 and 1.0 match, and for text without its case and spacing."""
    if column.is_nested:
        return cell
    if not column.is_number:
        return f"lower({_evened(cell)})"
    if any("," in value for value in column.sample):
        cell = f"replace({cell}::VARCHAR, ',', '.')"
    return f"try_cast({cell} AS DOUBLE)"


def _evened(cell: str) -> str:
    """Return the SQL for text in one Unicode normal form, with one plain space between words and none around them."""
    text = f"{cell}::VARCHAR"
    # Replacing is slow, and few cells need it.
    has_odd_space = " OR ".join(f"contains({text}, {space})" for space in ("'  '", "chr(9)", "chr(10)", "chr(13)"))
    is_odd = f"strlen({text}) <> length({text}) OR {has_odd_space}"
    evened = f"regexp_replace(nfc_normalize({text}), '{_SPACE}+', ' ', 'g')"
    return f"trim(CASE WHEN {is_odd} THEN {evened} ELSE {text} END)"


def _is_gap(column: Column, index: int) -> str:
    raw = f"raw{index}"
    plain = f"plain{index}"
    if column.is_nested:
        return f"({raw} IS NULL)"
    if column.is_number:
        unreadable = f"coalesce(lower(trim({raw}::VARCHAR)) IN {_NO_VALUE} OR {raw}::VARCHAR = 'NA', true)"
        return f"(CASE WHEN {plain} IS NULL THEN {unreadable} ELSE isnan({plain}) END)"
    return f"coalesce({plain} IN {_NO_VALUE} OR {raw}::VARCHAR = 'NA', true)"


def _cell_hash(column: Column, index: int, exact: bool) -> str:
    raw = f"raw{index}"
    plain = f"plain{index}"
    if column.is_nested:
        return f"hash({raw})"
    if column.is_number:  # Past 2^53, different whole numbers are one double.
        return f"CASE WHEN abs({plain}) < 9e15 THEN hash({plain}) ELSE hash(coalesce({raw}::VARCHAR, '')) END"
    if exact:
        return f"hash(coalesce({raw}::VARCHAR, ''))"
    return f"hash(coalesce({plain}, ''))"


def _label(column: Column, index: int) -> str:
    """Return the SQL for a label as it is shown. Its letter case is kept, and is ignored when labels are compared."""
    text = f"left({_evened(f'raw{index}')}, {_LONGEST_LABEL})"
    if column.is_number:
        whole = f"try_cast(plain{index} AS BIGINT)"
        return f"CASE WHEN plain{index} = {whole} THEN {whole}::VARCHAR ELSE {text} END"
    return text
