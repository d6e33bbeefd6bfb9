"""Guesses which columns are the label, the inputs and the row ids, from their names and a sample of rows.

The label is a column named `label`, `target`, `class`, `y` or the like, or else a last column with few values. The
inputs are text columns named `text`, `prompt`, `sentence1` or the like, or else all other columns. Row ids, such as
`id`, `index`, a counter, a UUID or a unique `*_id`, are left out.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal

from mlflow_doctor.core.errors import InputError, did_you_mean
from mlflow_doctor.core.roles import words_of
from mlflow_doctor.core.text import listed

Split = Literal["train", "held_out", "other"]
_LabelFrom = Literal["user", "name", "position"]

# Each best first.
_LABELS = (
    "label",
    "labels",
    "gold label",
    "class label",
    "target",
    "class",
    "y",
    "sentiment",
    "intent",
    "emotion",
    "outcome",
    "category",
)
_INPUTS = (
    "text",
    "input",
    "inputs",
    "prompt",
    "instruction",
    "question",
    "sentence",
    "premise",
    "hypothesis",
    "review",
    "content",
    "message",
    "messages",
    "conversations",
    "tweet",
    "comment",
    "body",
    "query",
    "context",
    "document",
    "utterance",
)
_OUTPUTS = ("output", "response", "completion", "answer", "answers", "summary", "chosen", "rejected", "solution")
_ABOUT_THE_ROW = (
    "source",
    "split",
    "lang",
    "language",
    "dataset",
    "fold",
    "annotator",
    "date",
    "created at",
    "timestamp",
)
_IDS = (
    "",
    "id",
    "idx",
    "index",
    "uid",
    "uuid",
    "guid",
    "row",
    "rowid",
    "row id",
    "row number",
    "unnamed 0",
    "index level 0",
)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_NUMBER = re.compile(r"-?(0|[1-9]\d*)([.,]\d+)?(e[+-]?\d+)?|nan", re.IGNORECASE)  # 007 is a code, and not 7.
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d.*)?")
_MOST_GUESSED_CLASSES = 20
_MOST_COLUMNS_BESIDE_TEXT = 4
_MOST_COLUMNS_SHOWN = 12
_TOO_LONG_FOR_A_NAME = 30
_LEAST_SHARE_OF_NUMBERS = 0.9
_FEWEST_WORDS_OF_PROSE = 3
_CHARACTERS_PER_WORD = 4
"""Text that is not ASCII may have no spaces, so its words are also estimated from its length."""
_FEWEST_OPEN_ENDED_VALUES = 100
_MOST_ROWS_PER_OPEN_ENDED_VALUE = 10
_NEGLIGIBLE_CHANCE = 1e-4
"""Features go together, so matches are far likelier than they would be among independent columns."""
_LEAST_DISTINCTNESS_OF_KEY = 0.98
"""As a share of the distinct values of the most varied column."""
_MOST_COLUMNS_OF_NARROW_TABLE = 4
_FEWEST_SERIAL_VALUES = 10


def key_of(name: str) -> str:
    """Return a column's name without its spelling: `Row_ID` and `row id` have the same key."""
    return " ".join(words_of(name))


def is_known(name: str) -> bool:
    """Return whether a dataset would have a column of this name."""
    return 1 < len(name) < _TOO_LONG_FOR_A_NAME and key_of(name) in (*_LABELS, *_INPUTS, *_OUTPUTS, "id", "idx")


@dataclass(frozen=True, eq=False)
class Column:
    """A column of a dataset, and what a sample of its values says of it."""

    name: str
    sample: Sequence[str]
    """The first values that are not blank, as text."""
    is_nested: bool = False
    """Whether it holds lists, structures or bytes, which are compared as they are."""

    @property
    def key(self) -> str:
        return key_of(self.name)

    @cached_property
    def distinct(self) -> int:
        return len(set(self.sample))

    @cached_property
    def is_number(self) -> bool:
        if not self.sample:
            return False
        numbers = sum(1 for value in self.sample if _NUMBER.fullmatch(value))
        return numbers >= _LEAST_SHARE_OF_NUMBERS * len(self.sample)

    @cached_property
    def is_date(self) -> bool:
        return bool(self.sample) and all(map(_DATE.fullmatch, self.sample))

    @cached_property
    def is_prose(self) -> bool:
        if self.is_nested:
            return True
        if not self.sample:
            return False
        words = sum(map(_count_words, self.sample))
        return words >= _FEWEST_WORDS_OF_PROSE * len(self.sample) and not self.is_number

    @property
    def is_varied(self) -> bool:
        return self.is_nested or self.distinct > len(self.sample) / 2

    @property
    def is_open_ended(self) -> bool:
        """Whether it may hold anything, as opposed to a choice from a list.

        This has to hold even if most rows are copies.
        """
        many = max(_FEWEST_OPEN_ENDED_VALUES, len(self.sample) / _MOST_ROWS_PER_OPEN_ENDED_VALUE)
        if self.distinct >= many or self.is_varied or self.key in _INPUTS:
            return True
        return self.is_prose and self.distinct > _MOST_GUESSED_CLASSES

    @property
    def can_be_classes(self) -> bool:
        """Whether it may hold class labels, as opposed to a measurement or free text."""
        if self.is_nested:
            return False
        has_fractions = any(re.search(r"[.,]\d*[1-9]", value) for value in self.sample) and self.is_number
        is_measurement = has_fractions and self.distinct > 2
        is_free_text = self.is_prose and self.is_varied and self.distinct > _MOST_GUESSED_CLASSES
        return not is_measurement and not is_free_text

    @property
    def chance_of_match(self) -> float:
        """The chance that two rows picked at random have the same value here."""
        pairs = len(self.sample) * (len(self.sample) - 1)
        if not pairs:
            return 1.0
        equal_pairs = sum(count * (count - 1) for count in Counter(self.sample).values())
        return equal_pairs / pairs


def _count_words(text: str) -> int:
    words = text.count(" ") + 1
    if not text.isascii():
        words += len(text) // _CHARACTERS_PER_WORD
    return words


@dataclass(frozen=True)
class Choices:
    """What the user said about the columns."""

    label: str | None = None
    inputs: Sequence[str] = ()
    guess_freely: bool = True
    """Also take a column for the label on weak signs, such as being the last."""


@dataclass(frozen=True)
class Plan:
    """Which columns of a dataset are the label, the inputs and the row ids, and how that is known."""

    columns: Sequence[Column]
    label: Column | None
    label_from: _LabelFrom | None
    inputs: Sequence[Column]
    inputs_from: Literal["user", "name", "rest"]
    ids: Sequence[Column]

    @property
    def label_name(self) -> str | None:
        if self.label is None:
            return None
        return self.label.name

    @property
    def compared(self) -> list[Column]:
        """The columns in which two rows must agree to be duplicates."""
        if self.inputs_from != "user":
            return [column for column in self.columns if column not in self.ids]
        if self.label is None:
            return list(self.inputs)
        return [*self.inputs, self.label]

    def repeats_expected(self, rows: int) -> bool:
        """Return whether the inputs take so few values that, among this many rows, different examples look the same."""
        if any(column.is_open_ended for column in self.inputs):
            return False
        if len(self.inputs) == 1 and self.inputs[0].is_prose:
            return False
        chance_of_match = math.prod(column.chance_of_match for column in self.inputs)
        return rows * chance_of_match > _NEGLIGIBLE_CHANCE


def make_plan(columns: Sequence[Column], choices: Choices, dataset: str) -> Plan:
    """Return the plan for a dataset: what the user chose, and a guess for the rest."""
    inputs = [_named(columns, name, dataset) for name in choices.inputs]
    label: Column | None = None
    label_from: _LabelFrom | None = None
    if choices.label is not None:
        label = _named(columns, choices.label, dataset)
        label_from = "user"
        if label in inputs:
            raise InputError(f"{label.name!r} cannot be both the label and an input.")

    free = [column for column in columns if column is not label and column not in inputs]
    ids = _ids(free)
    free = [column for column in free if column not in ids]
    if label is None and len(free) + len(inputs) + len(ids) > 1:
        label, label_from = _guess_label(free, choices)
    plan = Plan(columns=columns, label=label, label_from=label_from, inputs=inputs, inputs_from="user", ids=ids)
    if inputs:
        return plan
    return _with_guessed_inputs(plan, [column for column in free if column is not label], dataset)


def _with_guessed_inputs(plan: Plan, free: Sequence[Column], dataset: str) -> Plan:
    """Return the plan with inputs from the `free` columns, which are neither the label nor ids."""
    ids = plan.ids
    if not free:  # As in image_id,label.
        free = ids
        ids = []
    if not free:
        raise InputError(f"{dataset} has no column besides the label.")
    texts = _text_inputs(free)
    if not texts:
        return replace(plan, inputs=free, inputs_from="rest", ids=ids)
    stamps = [column for column in free if column.key in ("created at", "timestamp") and column.is_varied]
    return replace(plan, inputs=texts, inputs_from="name", ids=[*ids, *stamps])


def _named(columns: Sequence[Column], name: str, dataset: str) -> Column:
    """Return the column of this name or, failing that, of another spelling of it."""
    for column in columns:
        if column.name == name:
            return column
    for column in columns:
        if column.key and column.key == key_of(name):
            return column
    names = [column.name for column in columns]
    shown = listed([repr(each) for each in names], _MOST_COLUMNS_SHOWN)
    raise InputError(f"{dataset} has no column {name!r}. It has {shown}.{did_you_mean(name, names)}")


def _ids(columns: Sequence[Column]) -> list[Column]:
    """Return the columns that only number or name the rows."""
    plain = [column for column in columns if column.key in _IDS or _is_serial(column)]
    most_distinct = max((column.distinct for column in columns), default=0)
    keys = [column for column in columns if column not in plain and _is_key(column, most_distinct)]
    others = [column for column in columns if column not in plain and column not in keys]
    others_tell_rows_apart = any(column.is_varied or column.is_prose for column in others)
    is_one_of_many = len(keys) == 1 and len(columns) > _MOST_COLUMNS_OF_NARROW_TABLE
    if others_tell_rows_apart or is_one_of_many:
        return plain + keys
    return plain


def _is_key(column: Column, most_distinct: int) -> bool:
    """Return whether a column such as `user_id` names the row. One that repeats is a feature.

    Rows copied whole repeat their id too, but no more than their text.
    """
    if not column.key.endswith((" id", " uuid")):
        return False
    return column.distinct >= _LEAST_DISTINCTNESS_OF_KEY * most_distinct and column.is_varied


def _is_serial(column: Column) -> bool:
    """Return whether a column counts up by one, or holds a UUID for each row."""
    values = column.sample
    if len(values) < _FEWEST_SERIAL_VALUES or column.key in (*_INPUTS, *_LABELS, "x"):
        return False
    if all(value.isdecimal() for value in values):
        return all(int(later) == int(earlier) + 1 for earlier, later in pairwise(values))
    return column.distinct == len(values) and all(map(_UUID.fullmatch, values))


def _guess_label(columns: Sequence[Column], choices: Choices) -> tuple[Column | None, _LabelFrom | None]:
    has_outputs = any(column.key in _OUTPUTS and column.is_prose for column in columns)
    is_bold = choices.guess_freely and not has_outputs
    label = _label_by_name(columns, is_bold)
    if label is not None:
        return label, "name"
    if is_bold:
        label = _label_by_position(columns)
        if label is not None:
            return label, "position"
    return None, None


def _label_by_name(columns: Sequence[Column], is_bold: bool) -> Column | None:
    for key in _LABELS:
        if key == "category" and not is_bold:  # A category is as often a feature or a remark.
            continue
        for column in columns:
            if column.key == key:
                return column
    if columns and columns[-1].key.endswith((" label", " target", " class")):
        return columns[-1]
    return None


def _label_by_position(columns: Sequence[Column]) -> Column | None:
    """Return a column of few values, if it is the last of all or the only one beside text."""
    candidates = [column for column in columns if _looks_like_classes(column)]
    if not candidates:
        return None
    is_last = candidates[-1] is columns[-1]
    is_only_one_beside_text = len(candidates) == 1 and any(column.is_prose for column in columns)
    if is_last or is_only_one_beside_text:
        return candidates[-1]
    return None


def _looks_like_classes(column: Column) -> bool:
    if not column.sample or column.distinct > _MOST_GUESSED_CLASSES or not column.can_be_classes:
        return False
    return not (column.is_varied or column.is_prose or column.key in (*_ABOUT_THE_ROW, *_INPUTS))


def _text_inputs(columns: Sequence[Column]) -> list[Column]:
    """Return the inputs of a text dataset, without its outputs and remarks. A table of features has none."""
    named = [column for column in columns if column.key.rstrip(" 0123456789") in _INPUTS]
    rest = [column for column in columns if column not in named and column.key not in (*_OUTPUTS, *_ABOUT_THE_ROW)]
    has_text = any(column.is_prose or column.is_varied for column in named)
    if not has_text or len(rest) > _MOST_COLUMNS_BESIDE_TEXT:
        return []
    return [column for column in columns if column in named or (column in rest and column.is_prose)]
