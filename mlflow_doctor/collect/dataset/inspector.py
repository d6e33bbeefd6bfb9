"""Checks datasets one after another, and gathers the evidence."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
import numpy as np

from mlflow_doctor.collect.dataset import counting
from mlflow_doctor.collect.dataset.columns import Choices, Split
from mlflow_doctor.collect.dataset.sampling import DatasetSampler
from mlflow_doctor.collect.dataset.scanning import Scanned, Scanner
from mlflow_doctor.collect.dataset.sources import Frame, Source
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
    sampler: DatasetSampler | None
    """It holds the sources, and is dropped once the sample has been taken."""
    is_frame: bool
    profile: DatasetProfile | None = None
    sample: Sample | None = None
    has_classes: bool = False

    @property
    def has_label_to_predict(self) -> bool:
        return self.data.plan.label is not None and self.split != "held_out"


@dataclass
class _Pair:
    """Two datasets from either side of the split, and what they share."""

    train: _Dataset
    held_out: _Dataset
    found: Overlap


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
        self._pairs: list[_Pair] = []
        self._rows_left_out: dict[str, int] = {}
        self._cancelled = False
        self._activity = ""

    def add(
        self, name: str, sources: Sequence[Source], choices: Choices, split: Split = "train", location: str = ""
    ) -> None:
        """Count what is wrong within a dataset, and what it shares with those on the other side of the split."""
        with self._explained(name), np.errstate(all="ignore"):
            data = self._scan(name, sources, choices)
            self._rows_left_out[name] = sum(source.rows_left_out for source in sources)
            self._allow_memory_for(data.rows)
            sampler = DatasetSampler(data.plan, data.rows, functools.partial(self._scanner.draw, sources, data))
            is_frame = any(isinstance(source, Frame) for source in sources)
            dataset = _Dataset(data, split, location, sampler, is_frame)
            self._activity = f"Counting in {name}"
            if not (split == "held_out" and self._asked):
                dataset.profile = self._profile(dataset)
            self._add_pairs(dataset)
            self._datasets.append(dataset)

    def examine_samples(self) -> None:
        """Add what only a sample shows. That takes another reading, so the counts can be had before it.

        The records are replaced and not changed, since another thread may be judging them.
        """
        for dataset in self._datasets:
            if self._needs_sample(dataset):
                with self._explained(dataset.data.name), np.errstate(all="ignore"):
                    _take_sample(dataset)
        for pair in self._pairs:
            trained = pair.train.sample
            given = pair.held_out.sample
            if pair.found.copies is None and trained is not None and given is not None:
                with np.errstate(all="ignore"):
                    pair.found = _with_samples(pair.found, trained, given, pair.train.has_classes)

    def _needs_sample(self, dataset: _Dataset) -> bool:
        """A file can wait for a split to compare it with. A frame cannot, since the script may change or free it."""
        is_paired = any(dataset is pair.train or dataset is pair.held_out for pair in self._pairs)
        return is_paired or dataset.has_label_to_predict or dataset.is_frame

    def _allow_memory_for(self, rows: int) -> None:
        wanted = min(self._most_memory, rows * _MEMORY_PER_ROW)
        self._memory = max(self._memory, wanted)
        self._connection.execute(f"SET memory_limit = '{self._memory // _MIB}MiB'")

    def _profile(self, dataset: _Dataset) -> DatasetProfile:
        held_out = dataset.split == "held_out"
        profile = counting.profile(self._connection, dataset.data, held_out=held_out, keep_cells=self._keep_cells)
        profile.location = dataset.location
        label = dataset.data.plan.label
        if label is not None and not held_out:
            dataset.has_classes = profile.classes is not None or not label.is_number
        return profile

    def _add_pairs(self, new: _Dataset) -> None:
        for other in self._datasets:
            # A run that logs one file for both may split it afterwards.
            is_same_file = not self._asked and _files(other.data) == _files(new.data)
            if other.data.plan is not new.data.plan or is_same_file:
                continue
            if new.split == "held_out" and other.split == "train":
                self._pairs.append(self._pair(train=other, held_out=new))
            elif new.split == "train" and other.split == "held_out":
                self._pairs.append(self._pair(train=new, held_out=other))

    def _pair(self, train: _Dataset, held_out: _Dataset) -> _Pair:
        found = counting.overlap(self._connection, train=train.data, held_out=held_out.data)
        found.location = held_out.location
        found.is_label_guessed = train.data.plan.label_from == "position"
        return _Pair(train, held_out, found)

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
        """Make `add` or `examine_samples` raise soon. This is for another thread to call."""
        self._cancelled = True
        with contextlib.suppress(duckdb.Error):  # It may have been closed by now.
            self._connection.interrupt()

    def evidence(self) -> Data:
        """Return the counts of all the datasets so far."""
        profiles = [dataset.profile for dataset in self._datasets if dataset.profile is not None]
        overlaps = [pair.found for pair in self._pairs]
        facts = {profile.name: _describe(profile) for profile in profiles}
        profiled = set(facts)
        for overlap in overlaps:
            if overlap.held_out not in profiled:
                facts[overlap.held_out] = counted(overlap.rows, "held-out row")
        for name, rows in self._rows_left_out.items():
            if rows and name in facts:
                facts[name] += f"; {counted(rows, 'row')} of units, headings or totals left out"
        return Data(facts=facts, asked=self._asked, datasets=profiles, overlaps=overlaps)

    def close(self) -> None:
        """Drop the fingerprints, and remove the temporary folder."""
        for dataset in self._datasets:
            dataset.sampler = None
        self._connection.close()
        self._scratch.cleanup()


def _take_sample(dataset: _Dataset) -> None:
    """Sample a dataset, unless that has been done, and add to its profile what predicts its label."""
    sampler = dataset.sampler
    if sampler is None:
        return
    dataset.sampler = None
    sample = sampler.sample()
    dataset.sample = sample
    if dataset.profile is None or not dataset.has_label_to_predict:
        return
    profile = replace(dataset.profile, predictors=sampler.predictors())
    if sample is not None and sample.labels is not None and not dataset.has_classes:
        profile.labels_drift = drifts(sample.labels)
    dataset.profile = profile


def _with_samples(counts: Overlap, trained: Sample, given: Sample, are_classes: bool) -> Overlap:
    """Return the counts, with what is also measured between the rows of a fit and those of its evaluation."""
    found = replace(counts, columns=trained.width)
    found.copies = count_copies(trained, given)
    found.copies.examples = []  # They are places in a sample. The overlap has the rows' own numbers.
    found.relatives = find_relatives(trained, given, are_classes)
    found.windows = find_windows(trained, given)
    found.means_of_label = find_means_of_label(trained, given)
    return found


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
