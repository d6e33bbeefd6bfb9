"""Checks datasets one after another, and gathers the evidence."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np

from mlflow_doctor.collect.dataset import counting
from mlflow_doctor.collect.dataset.columns import Choices, Split
from mlflow_doctor.collect.dataset.sampling import DatasetSampler
from mlflow_doctor.collect.dataset.scanning import Scanned, Scanner
from mlflow_doctor.collect.dataset.sources import Source
from mlflow_doctor.collect.machine.limits import read_memory
from mlflow_doctor.collect.rows.copies import count_copies
from mlflow_doctor.collect.rows.relatives import find_means_of_label, find_relatives
from mlflow_doctor.collect.rows.sample import Sample, drifts
from mlflow_doctor.collect.rows.windows import find_windows
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.evidence.data import Data, DatasetProfile, Overlap
from mlflow_doctor.core.text import counted, listed

_MIB = 1 << 20
_LEAST_MEMORY = 256 * _MIB
_MEMORY_PER_THREAD = 128 * _MIB
_MEMORY_PER_ROW = 8
_MOST_THREADS = 8
_MOST_COLUMNS_SHOWN = 4

# The memory that is left is divided by one of these, to give the most that may be taken.
_MEMORY_DIVISOR_IN_PREFLIGHT = 4
_MEMORY_DIVISOR_BESIDE_RUN = 20


@dataclass
class _Dataset:
    """A dataset that was read, and what is kept to compare it with those that come later."""

    data: Scanned
    split: Split
    location: str
    sample: Sample | None = None
    has_classes: bool = False


class Inspector:
    """Keeps the fingerprints of what it has read, and a sample of bounded size.

    Past its memory limit the fingerprints go to a temporary folder.
    `asked` is true in a preflight, which may use the machine's cores, and false beside a run, which takes one.
    """

    def __init__(self, asked: bool, keep_cells: bool) -> None:
        self._asked = asked
        self._keep_cells = keep_cells
        self._scratch = tempfile.TemporaryDirectory(prefix="mlflow-doctor-")
        divisor = _MEMORY_DIVISOR_IN_PREFLIGHT if asked else _MEMORY_DIVISOR_BESIDE_RUN
        self._most_memory = max(_LEAST_MEMORY, read_memory().left // divisor)
        threads = 1
        if asked:
            threads = min(os.cpu_count() or 1, _MOST_THREADS, self._most_memory // _MEMORY_PER_THREAD)
        self._memory = max(_LEAST_MEMORY, threads * _MEMORY_PER_THREAD)
        self._connection = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,  # That would be a download.
                "memory_limit": f"{self._memory // _MIB}MiB",
                "temp_directory": self._scratch.name,
                "threads": threads,
            }
        )
        # Progress is tracked, for `progress`, but DuckDB must not draw its own bar on stdout or in a notebook.
        # In a notebook without ipywidgets it refuses both settings, and then draws nothing anyway.
        with contextlib.suppress(duckdb.InvalidInputException):
            self._connection.execute("SET enable_progress_bar_print = false; SET enable_progress_bar = true")
        self._scanner = Scanner(self._connection, Path(self._scratch.name), self._before_query)
        self._datasets: list[_Dataset] = []
        self._profiles: list[DatasetProfile] = []
        self._overlaps: list[Overlap] = []
        self._cancelled = False
        self._activity = ""

    def add(
        self, name: str, sources: Sequence[Source], choices: Choices, split: Split = "train", location: str = ""
    ) -> None:
        """Count what is wrong within a dataset, and what it shares with those on the other side of the split."""
        with self._explained(name), np.errstate(all="ignore"):
            data = self._scan(name, sources, choices)
            self._allow_memory_for(data.rows)
            dataset = _Dataset(data, split, location)
            sampler = DatasetSampler(data.plan, data.rows, functools.partial(self._scanner.draw, sources, data))
            dataset.sample = sampler.sample()
            self._activity = f"Counting in {name}"
            if not (split == "held_out" and self._asked):
                self._profiles.append(self._profile(dataset, sampler))
            self._add_overlaps(dataset)
            self._datasets.append(dataset)

    def _allow_memory_for(self, rows: int) -> None:
        wanted = min(self._most_memory, rows * _MEMORY_PER_ROW)
        self._memory = max(self._memory, wanted)
        self._connection.execute(f"SET memory_limit = '{self._memory // _MIB}MiB'")

    def _profile(self, dataset: _Dataset, sampler: DatasetSampler) -> DatasetProfile:
        held_out = dataset.split == "held_out"
        profile = counting.profile(self._connection, dataset.data, held_out=held_out, keep_cells=self._keep_cells)
        profile.location = dataset.location
        label = dataset.data.plan.label
        if label is None or held_out:
            return profile
        profile.predictors = sampler.predictors()
        dataset.has_classes = profile.classes is not None or not label.is_number
        if dataset.sample is not None and dataset.sample.labels is not None and not dataset.has_classes:
            profile.labels_drift = drifts(dataset.sample.labels)
        return profile

    def _add_overlaps(self, new: _Dataset) -> None:
        for other in self._datasets:
            # A run that logs one file for both may split it afterwards.
            is_same_file = not self._asked and _files(other.data) == _files(new.data)
            if other.data.plan is not new.data.plan or is_same_file:
                continue
            if new.split == "held_out" and other.split == "train":
                self._overlaps.append(self._overlap(train=other, held_out=new))
            elif new.split == "train" and other.split == "held_out":
                self._overlaps.append(self._overlap(train=new, held_out=other))

    def _overlap(self, train: _Dataset, held_out: _Dataset) -> Overlap:
        found = counting.overlap(self._connection, train=train.data, held_out=held_out.data)
        found.location = held_out.location
        found.is_label_guessed = train.data.plan.label_from == "position"
        if train.sample is not None and held_out.sample is not None:
            found.columns = train.sample.width
            _compare_samples(found, train.sample, held_out.sample, train.has_classes)
        return found

    def _scan(self, name: str, sources: Sequence[Source], choices: Choices) -> Scanned:
        """Read a dataset, by the first one's plan if it has the same inputs. Only then can the two be compared."""
        if not self._datasets:
            return self._scanner.scan(name, sources, choices)
        first = self._datasets[0].data
        data = self._scanner.scan(name, sources, first.plan)
        lacking = [repr(column.name) for column in first.plan.inputs if column in data.absent]
        if self._asked:
            if lacking:
                raise InputError(
                    f"{name} lacks {listed(lacking)}, an input of {first.name}. "
                    "Name the inputs that both have with --input-column."
                )
            return data
        has_own_label = choices.label is not None and choices.label != first.plan.label_name
        if lacking or has_own_label:
            return self._scanner.scan(name, sources, choices)
        return data

    @contextlib.contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise InputError(
                f"There was not enough memory or temporary disk space to check {name}. Set TMPDIR to a larger disk."
            ) from error

    def _before_query(self, source: Source) -> None:
        if self._cancelled:
            raise duckdb.InterruptException("cancelled")
        self._activity = f"Reading {source.name}"

    def progress(self) -> tuple[str, float | None]:
        """Return what is being done, and the percentage of it, if known. This is for another thread to call."""
        if not hasattr(self._connection, "query_progress"):
            return self._activity, None
        percent = self._connection.query_progress()
        activity = self._activity
        if percent >= 0 and activity.startswith("Reading"):
            return activity, percent
        return activity, None

    def cancel(self) -> None:
        """Make `add` raise soon. This is for another thread to call."""
        self._cancelled = True
        with contextlib.suppress(duckdb.Error):  # It may have been closed by now.
            self._connection.interrupt()

    def evidence(self) -> Data:
        """Return the counts of all the datasets so far."""
        facts = {profile.name: _describe(profile) for profile in self._profiles}
        profiled = set(facts)
        for overlap in self._overlaps:
            if overlap.held_out not in profiled:
                facts[overlap.held_out] = counted(overlap.rows, "held-out row")
        return Data(facts=facts, asked=self._asked, datasets=list(self._profiles), overlaps=list(self._overlaps))

    def close(self) -> None:
        """Drop the fingerprints, and remove the temporary folder."""
        self._connection.close()
        self._scratch.cleanup()


def _compare_samples(found: Overlap, trained: Sample, given: Sample, are_classes: bool) -> None:
    """Add what is also measured between the rows of a fit and those of its evaluation."""
    found.copies = count_copies(trained, given)
    found.copies.examples = []  # They are places in a sample. The overlap has the rows' own numbers.
    found.relatives = find_relatives(trained, given, are_classes)
    found.windows = find_windows(trained, given)
    found.means_of_label = find_means_of_label(trained, given)


def _files(data: Scanned) -> list[str]:
    return [name for _, name in data.starts]


def _describe(profile: DatasetProfile) -> str:
    """Return the report's line on a dataset: its size, and which columns were taken for what."""
    label = "no label column found"
    if profile.label is not None:
        label = f"label {profile.label!r}"
    if profile.label_from in ("name", "position"):
        label += " (guessed)"
    inputs = f"input {_quoted(profile.inputs)}"
    if profile.inputs_from != "user":
        inputs += " (guessed)"
    parts = [counted(profile.rows, "row"), label, inputs]
    if profile.ignored:
        parts.append(f"{_quoted(profile.ignored)} taken as row id")
    return "; ".join(parts)


def _quoted(names: Sequence[str]) -> str:
    return listed([repr(name) for name in names], _MOST_COLUMNS_SHOWN)
