"""The SQL that reduces each row to a few hashes. All counting is done on these, so the text is read only once."""

from collections.abc import Mapping, Sequence

from mlflow_doctor.collect.dataset.columns import Column, Plan

GAPS_PER_MASK = 62
_LONGEST_LABEL = 200
_NO_VALUE = "('', 'nan', 'null', 'n/a', '#n/a')"
_SPACE = r"[\s\x{a0}\x{2000}-\x{200a}\x{202f}\x{3000}]"


def mask_names(plan: Plan) -> list[str]:
    return [f"gaps{index}" for index in range(0, len(plan.columns), GAPS_PER_MASK)]


def table_definition(plan: Plan) -> str:
    """`input` and `loose` ignore case and spacing, and `exact` does not. `input` is null for a row with no input."""
    masks = "".join(f", {name} BIGINT" for name in mask_names(plan))
    return f"(input UBIGINT, loose UBIGINT, exact UBIGINT, label VARCHAR{masks})"


def select(plan: Plan, positions: Mapping[Column, int], source: str, skip_empty_rows: bool) -> str:
    """`positions` says which of the source's c0, c1... each column is. One that it lacks is missing in each row."""
    number = {column: index for index, column in enumerate(plan.columns)}
    raw = [
        f"{f'c{positions[column]}' if column in positions else 'NULL'} AS raw{index}"
        for column, index in number.items()
    ]
    plain = [f"{_plain(column, f'raw{index}')} AS plain{index}" for column, index in number.items()]
    gaps = {column: _is_gap(column, index) for column, index in number.items()}

    def hashed(columns: Sequence[Column], exact: bool = False) -> str:
        # Sorted, so that the order of a file's columns does not matter.
        cells = [_cell_hash(each, number[each], exact) for each in sorted(columns, key=lambda each: each.key)]
        return f"hash({', '.join(cells)})"

    label = "NULL"
    if plan.label and plan.label.can_be_classes:
        label = f"CASE WHEN NOT {gaps[plan.label]} THEN {_label(plan.label, number[plan.label])} END"
    masks = [
        " + ".join(
            f"({gap}::BIGINT << {bit})" for bit, gap in enumerate(list(gaps.values())[start : start + GAPS_PER_MASK])
        )
        for start in range(0, len(gaps), GAPS_PER_MASK)
    ]
    no_input = " AND ".join(gaps[column] for column in plan.inputs)
    has_cells = " OR ".join(f"trim(c{position}) <> ''" for position in positions.values())
    return f"""
        SELECT CASE WHEN NOT ({no_input}) THEN {hashed(plan.inputs)} END,
               {hashed(plan.compared)}, {hashed(plan.compared, exact=True)}, {label}, {", ".join(masks)}
        FROM (
            SELECT *, {", ".join(plain)}
            FROM (SELECT {", ".join(raw)} FROM ({source}) {f"WHERE {has_cells}" if skip_empty_rows else ""})
        )"""


def _plain(column: Column, cell: str) -> str:
    """A number as a number, so that 1 and 1.0 match, and text without its case and spacing."""
    if column.is_nested:
        return cell
    if column.is_number:
        has_commas = any("," in value for value in column.sample)
        value = f"replace({cell}::VARCHAR, ',', '.')" if has_commas else cell
        return f"try_cast({value} AS DOUBLE)"
    return f"lower({_evened(cell)})"


def _evened(cell: str) -> str:
    """Text in one Unicode normal form, with one plain space between words and none around them."""
    text = f"{cell}::VARCHAR"
    # Replacing is slow, and few cells need it.
    has_odd_space = " OR ".join(f"contains({text}, {space})" for space in ("'  '", "chr(9)", "chr(10)", "chr(13)"))
    is_odd = f"strlen({text}) <> length({text}) OR {has_odd_space}"
    evened = f"regexp_replace(nfc_normalize({text}), '{_SPACE}+', ' ', 'g')"
    return f"trim(CASE WHEN {is_odd} THEN {evened} ELSE {text} END)"


def _is_gap(column: Column, index: int) -> str:
    raw, plain = f"raw{index}", f"plain{index}"
    if column.is_nested:
        return f"({raw} IS NULL)"
    if column.is_number:
        unreadable = f"coalesce(lower(trim({raw}::VARCHAR)) IN {_NO_VALUE} OR {raw}::VARCHAR = 'NA', true)"
        return f"(CASE WHEN {plain} IS NULL THEN {unreadable} ELSE isnan({plain}) END)"
    return f"coalesce({plain} IN {_NO_VALUE} OR {raw}::VARCHAR = 'NA', true)"


def _cell_hash(column: Column, index: int, exact: bool) -> str:
    raw, plain = f"raw{index}", f"plain{index}"
    if column.is_nested:
        return f"hash({raw})"
    if column.is_number:  # past 2^53, different whole numbers are one double
        return f"CASE WHEN abs({plain}) < 9e15 THEN hash({plain}) ELSE hash(coalesce({raw}::VARCHAR, '')) END"
    return f"hash(coalesce({f'{raw}::VARCHAR' if exact else plain}, ''))"


def _label(column: Column, index: int) -> str:
    """A label as it is shown. Its letter case is kept, and is ignored when labels are compared."""
    text = f"left({_evened(f'raw{index}')}, {_LONGEST_LABEL})"
    if column.is_number:
        whole = f"try_cast(plain{index} AS BIGINT)"
        return f"CASE WHEN plain{index} = {whole} THEN {whole}::VARCHAR ELSE {text} END"
    return text
