"""Traces rows back to the preprocessing steps that they came from, outside any pipeline.

Between a step and a model, rows are split, joined and put into frames. So they are recognised by their values.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from mlflow_doctor.collect.fits.memory import Memory
from mlflow_doctor.collect.rows.copies import count_copies
from mlflow_doctor.collect.rows.sample import Sample, positions_among
from mlflow_doctor.core.evidence.rows import Step

_TRACED_COLUMNS = 3
_FIRST_ROWS = 100
_MOST_LOOKUPS = 10_000
_FEWEST_MATCHES = 3
_DECIMALS = 6
"""A number with more decimals than this does not turn up twice by chance."""
_MOST_TRACED = 12
_NEARLY_ALL = 0.9


@dataclass(eq=False)
class FittedStep:
    """One fit of a transformer."""

    name: str
    location: str
    fitted_on: Sample
    learns: Literal["labels", "rows", "statistics", "nothing"]
    learned: tuple[int, ...]
    kept_columns: int | None
    """How many a selector keeps. The user may pick them by hand, and never call `transform`."""
    applied_to: set[int] = field(default_factory=set)
    """The lengths of the tables that it has transformed."""


@dataclass(eq=False)
class Output:
    """What one call of a step was given, and what it made."""

    step: FittedStep
    given: Sample
    made: Sample

    @cached_property
    def values(self) -> np.ndarray:
        """The telling numbers in a few columns, in order. Those that only passed through tell nothing of a step."""
        columns = self.made.numeric
        if self.step.kept_columns is not None:
            return _telling(self.made.cells[:, columns[:_TRACED_COLUMNS]])
        if not np.array_equal(self.made.positions, self.given.positions):
            # The two were sampled apart, so the numbers that passed through are found by value.
            values = _telling(self.made.cells[:, columns[:_TRACED_COLUMNS]])
            if np.isin(_telling(self.given.thinned), values).any():
                return values[:0]
            return values
        columns.sort(key=lambda column: -len(self._new_values(column, _FIRST_ROWS)))
        new = [self._new_values(column, len(self.made)) for column in columns[:_TRACED_COLUMNS]]
        return np.unique(np.concatenate([[], *new]))

    def _new_values(self, column: int, rows: int) -> np.ndarray:
        made = self.made.cells[:rows, column]
        return _telling(made[~(made[:, None] == self.given.cells[:rows]).any(axis=1)])

    @cached_property
    def is_of_fitted_rows(self) -> bool:
        if self.given.has_same_rows(self.step.fitted_on):
            return True
        copies = count_copies(self.step.fitted_on, self.given)
        return min(copies.unlikely, copies.equal / copies.compared / copies.coverage) >= _NEARLY_ALL

    def matches(self, sample: Sample) -> np.ndarray:
        """Return which of some cells of the sample hold a number that this call made."""
        cells = _some_cells(sample)
        if not len(self.values):
            return np.zeros(cells.shape, bool)
        return self.values[np.minimum(np.searchsorted(self.values, cells), len(self.values) - 1)] == cells

    def went_into(self, sample: Sample) -> bool:
        if self.made.has_same_rows(sample):
            return True
        is_narrow_enough = self.step.kept_columns is None or sample.width < self.given.width
        return is_narrow_enough and self.matches(sample).sum() >= _FEWEST_MATCHES

    def holds_rows_of(self, sample: Sample) -> bool:
        """Return whether it made those very rows. Values that are a row's own tell that, and a category's do not."""
        if self.made.has_same_rows(sample):
            return True
        matches = self.matches(sample)[:, sample.distinct >= _NEARLY_ALL * len(sample.thinned)]
        return bool((matches.sum(axis=0) >= max(_FEWEST_MATCHES, len(matches) * self.made.coverage / 2)).any())


def _some_cells(sample: Sample) -> np.ndarray:
    return sample.cells[positions_among(len(sample), _MOST_LOOKUPS // sample.cells.shape[1])]


def _telling(cells: np.ndarray) -> np.ndarray:
    return np.unique(cells[np.isfinite(cells) & (cells != cells.round(_DECIMALS))])


class Steps:
    """The latest steps of the process, and what they made."""

    def __init__(self) -> None:
        self.fitted: Memory[FittedStep] = Memory(lambda step: step.fitted_on.cells.size)
        self._outputs: Memory[Output] = Memory(lambda output: output.given.cells.size + output.made.cells.size)

    def add_output(self, step: FittedStep, given: Sample, made: Sample) -> None:
        if len(step.applied_to) < _MOST_TRACED:
            step.applied_to.add(given.rows)
        if step.learns != "nothing" and not made.has_same_rows(given):
            self._outputs.add(Output(step, given, made))

    def behind(self, sample: Sample) -> dict[FittedStep, list[Output]]:
        """Return the steps that the rows came through, each with those of its outputs that went straight into them."""
        found: dict[FittedStep, list[Output]] = {}
        inputs: list[Sample] = []
        for output in self._outputs.newest_first()[:_MOST_TRACED]:
            if _is_superseded(output.step, found):
                continue
            if output.went_into(sample):
                found.setdefault(output.step, []).append(output)
                inputs.append(output.given)
            elif any(map(output.went_into, inputs)):
                found.setdefault(output.step, [])
                inputs.append(output.given)
        if not any(step.kept_columns for step in found):
            selectors = (step for step in self.fitted.newest_first() if step.kept_columns == sample.width)
            selector = next(selectors, None)
            if selector is not None:
                found[selector] = []
        return found

    def describe(self, given: Sample, trained: Sample | None, of_training: list[FittedStep]) -> list[Step]:
        """Return the steps behind evaluated rows. With no `trained`, they are the rows of a cross-validation."""
        described = []
        for step, outputs in self.behind(given).items():
            found = Step(step.name, step.location, step.fitted_on.rows, step.learns)
            found.saw_evaluated = any(each.is_of_fitted_rows and each.holds_rows_of(given) for each in outputs)
            if trained is None:
                found.saw_evaluated |= step.fitted_on.rows == given.rows
            else:
                found.saw_evaluated |= step in of_training and _was_fitted_on_both(step, trained, given)
                found.replaces = _replaced(step, trained, given, of_training)
            described.append(found)
        return described


def _is_superseded(step: FittedStep, later: dict[FittedStep, list[Output]]) -> bool:
    """Return whether a later selector accounts for the rows. Two that keep the same columns make the same values."""
    return step.kept_columns is not None and any(each is not step and each.kept_columns for each in later)


def _was_fitted_on_both(step: FittedStep, trained: Sample, given: Sample) -> bool:
    # A test set is often as long as the validation set that was split off after the step.
    came_later = given.rows in step.applied_to and trained.rows not in step.applied_to
    return step.fitted_on.rows == trained.rows + given.rows and not came_later


def _replaced(step: FittedStep, trained: Sample, given: Sample, of_training: list[FittedStep]) -> str | None:
    """Return the line of the fit that the training rows went through, if this step was fitted again on the others."""
    twins = [each for each in of_training if each.name == step.name and each.fitted_on.rows >= trained.rows]
    if not twins or step.fitted_on.rows != given.rows or any(each.learned == step.learned for each in twins):
        return None
    return twins[0].location
