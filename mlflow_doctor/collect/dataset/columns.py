"""Guesses which columns are the label, the inputs and the row ids, from their names and a sample of rows."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal

from mlflow_doctor.core.errors import InputError, did_you_mean
from mlflow_doctor.core.roles import words_of
from mlflow_doctor.core.text import listed

Split = Literal["train", "held_out", "other"]

# Each best first.
_LABELS = (
    "label", "labels", "gold label", "class label", "target", "class", "y", "sentiment", "intent", "emotion",
    "outcome", "category",
)  # fmt: skip
_INPUTS = (
    "text", "input", "inputs", "prompt", "instruction", "question", "sentence", "premise", "hypothesis", "review",
    "content", "message", "messages", "conversations", "tweet", "comment", "body", "query", "context", "document",
    "utterance",
)  # fmt: skip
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
_NUMBER = re.compile(r"-?(0|[1-9]\d*)([.,]\d+)?(e[+-]?\d+)?|nan", re.IGNORECASE)  # 007 is a code, and not 7
_MOST_GUESSED_CLASSES = 20
_MOST_COLUMNS_BESIDE_TEXT = 4


def key_of(name: str) -> str:
    return " ".join(words_of(name))


def is_known(name: str) -> bool:
    return 1 < len(name) < 30 and key_of(name) in (*_LABELS, *_INPUTS, *_OUTPUTS, "id", "idx")


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    sample: Sequence[str]
    """The first values that are not blank, as text."""
    is_nested: bool = False
    """A list, a structure or bytes, which is compared as it is."""

    @property
    def key(self) -> str:
        return key_of(self.name)

    @cached_property
    def distinct(self) -> int:
        return len(set(self.sample))

    @cached_property
    def is_number(self) -> bool:
        return bool(self.sample) and sum(map(bool, map(_NUMBER.fullmatch, self.sample))) >= 0.9 * len(self.sample)

    @cached_property
    def is_prose(self) -> bool:
        words = sum(value.count(" ") + 1 + (0 if value.isascii() else len(value) // 4) for value in self.sample)
        return self.is_nested or (words >= 3 * len(self.sample) > 0 and not self.is_number)

    @property
    def is_varied(self) -> bool:
        return self.is_nested or self.distinct > len(self.sample) / 2

    @property
    def is_open_ended(self) -> bool:
        """As opposed to a choice from a list. It has to hold even if most rows are copies."""
        many = self.distinct >= max(100, len(self.sample) / 10)
        return (
            many or self.is_varied or self.key in _INPUTS or (self.is_prose and self.distinct > _MOST_GUESSED_CLASSES)
        )

    @property
    def can_be_classes(self) -> bool:
        """As opposed to a measurement or free text."""
        fractions = any(re.search(r"[.,]\d*[1-9]", value) for value in self.sample) and self.is_number
        many = self.distinct > _MOST_GUESSED_CLASSES
        return not (self.is_nested or (fractions and self.distinct > 2) or (self.is_prose and self.is_varied and many))

    @property
    def chance_of_match(self) -> float:
        """That two rows picked at random have the same value here."""
        pairs = len(self.sample) * (len(self.sample) - 1)
        return sum(count * (count - 1) for count in Counter(self.sample).values()) / pairs if pairs else 1.0


@dataclass(frozen=True)
class Choices:
    """What the user said about the columns."""

    label: str | None = None
    inputs: Sequence[str] = ()
    guess_freely: bool = True
    """Also take a column for the label on weak signs, such as being the last."""


@dataclass(frozen=True)
class Plan:
    columns: Sequence[Column]
    label: Column | None
    label_from: Literal["user", "name", "position"] | None
    inputs: Sequence[Column]
    inputs_from: Literal["user", "name", "rest"]
    ids: Sequence[Column]

    @property
    def compared(self) -> list[Column]:
        """The columns in which two rows must agree to be duplicates."""
        if self.inputs_from == "user":
            return [*self.inputs, *filter(None, [self.label])]
        return [column for column in self.columns if column not in self.ids]

    def repeats_expected(self, rows: int) -> bool:
        """Whether the inputs take so few values that, among this many rows, different examples often look the same."""
        if any(column.is_open_ended or (column.is_prose and len(self.inputs) == 1) for column in self.inputs):
            return False
        # Features go together, so matches are far likelier than they would be among independent columns.
        return rows * math.prod(column.chance_of_match for column in self.inputs) > 1e-4


def make_plan(columns: Sequence[Column], choices: Choices, dataset: str) -> Plan:
    inputs = [_named(columns, name, dataset) for name in choices.inputs]
    label = None if choices.label is None else _named(columns, choices.label, dataset)
    if label is not None and label in inputs:
        raise InputError(f"{label.name!r} cannot be both the label and an input.")
    free = [column for column in columns if column is not label and column not in inputs]
    ids = _ids(free)
    free = [column for column in free if column not in ids]
    label_from: Literal["user", "name", "position"] | None = "user"
    if label is None:
        label, label_from = _guess_label(free, choices) if len(free) + len(inputs) + len(ids) > 1 else (None, None)
    if inputs:
        return Plan(columns, label, label_from, inputs, "user", ids)
    free = [column for column in free if column is not label]
    if not free:  # as in image_id,label
        free, ids = ids, []
    if not free:
        raise InputError(f"{dataset} has no column besides the label.")
    if texts := _text_inputs(free):
        stamps = [column for column in free if column.key in ("created at", "timestamp") and column.is_varied]
        return Plan(columns, label, label_from, texts, "name", [*ids, *stamps])
    return Plan(columns, label, label_from, free, "rest", ids)


def _named(columns: Sequence[Column], name: str, dataset: str) -> Column:
    found = [column for column in columns if column.name == name]
    found = found or [column for column in columns if column.key and column.key == key_of(name)]
    if not found:
        names = [column.name for column in columns]
        raise InputError(
            f"{dataset} has no column {name!r}. It has {listed([*map(repr, names)], 12)}.{did_you_mean(name, names)}"
        )
    return found[0]


def _ids(columns: Sequence[Column]) -> list[Column]:
    plain = [column for column in columns if column.key in _IDS or _is_serial(column)]
    # A `user_id` that repeats is a feature. Rows copied whole repeat their id too, but no more than their text.
    most_distinct = max((column.distinct for column in columns), default=0)
    keys = [
        column
        for column in columns
        if column not in plain
        and column.key.endswith((" id", " uuid"))
        and column.distinct >= 0.98 * most_distinct
        and column.is_varied
    ]
    others_tell_rows_apart = any(
        column.is_varied or column.is_prose for column in columns if column not in plain + keys
    )
    return plain + keys if others_tell_rows_apart or (len(keys) == 1 and len(columns) > 4) else plain


def _is_serial(column: Column) -> bool:
    values = column.sample
    if len(values) < 10 or column.key in (*_INPUTS, *_LABELS, "x"):
        return False
    if all(value.isdecimal() for value in values):
        return all(int(later) == int(earlier) + 1 for earlier, later in pairwise(values))
    return column.distinct == len(values) and all(map(_UUID.fullmatch, values))


def _guess_label(
    columns: Sequence[Column], choices: Choices
) -> tuple[Column | None, Literal["name", "position"] | None]:
    has_outputs = any(column.key in _OUTPUTS and column.is_prose for column in columns)
    is_bold = choices.guess_freely and not has_outputs
    for key in _LABELS if is_bold else _LABELS[:-1]:  # a `category` is as often a feature or a remark
        if found := next((column for column in columns if column.key == key), None):
            return found, "name"
    if found := next(
        (
            column
            for column in columns
            if column.key.endswith((" label", " target", " class")) and column is columns[-1]
        ),
        None,
    ):
        return found, "name"
    if not is_bold:
        return None, None
    few = [
        column
        for column in columns
        if column.distinct <= _MOST_GUESSED_CLASSES
        and column.sample
        and column.can_be_classes
        and not (column.is_varied or column.is_prose or column.key in (*_ABOUT_THE_ROW, *_INPUTS))
    ]
    if few and (few[-1] is columns[-1] or (len(few) == 1 and any(column.is_prose for column in columns))):
        return few[-1], "position"
    return None, None


def _text_inputs(columns: Sequence[Column]) -> list[Column]:
    """The inputs of a text dataset, without its outputs and remarks. Nothing for a table of features."""
    named = [column for column in columns if column.key.rstrip(" 0123456789") in _INPUTS]
    rest = [column for column in columns if column not in named and column.key not in (*_OUTPUTS, *_ABOUT_THE_ROW)]
    if not named or len(rest) > _MOST_COLUMNS_BESIDE_TEXT or not any(each.is_prose or each.is_varied for each in named):
        return []
    return [column for column in columns if column in named or (column in rest and column.is_prose)]
