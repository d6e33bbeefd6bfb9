"""Checks datasets one after another, and gathers the evidence."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import duckdb

from mlflow_doctor.collect.dataset import counting
from mlflow_doctor.collect.dataset.columns import Choices, Split
from mlflow_doctor.collect.dataset.predictors import predictors
from mlflow_doctor.collect.dataset.scanning import Scanned, Scanner
from mlflow_doctor.collect.dataset.sources import Source
from mlflow_doctor.collect.machine.limits import read_memory
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.evidence.data import Data, DatasetProfile, Overlap
from mlflow_doctor.core.text import counted, listed

_MIB = 1 << 20
_LEAST_MEMORY = 256 * _MIB
_MEMORY_PER_THREAD = 128 * _MIB
_MEMORY_PER_ROW = 8
_MOST_THREADS = 8


class Inspector:
    """Keeps the fingerprints of what it has read, never the data. Past its memory limit they go to a temporary folder.

    `asked` is true in a preflight, which may use the machine's cores, and false beside a run, which takes one.
    """

    def __init__(self, asked: bool, keep_cells: bool) -> None:
        self._asked, self._keep_cells = asked, keep_cells
        self._scratch = tempfile.TemporaryDirectory(prefix="mlflow-doctor-")
        self._most_memory = max(_LEAST_MEMORY, read_memory()[2] // (4 if asked else 20))
        threads = min(os.cpu_count() or 1, _MOST_THREADS, self._most_memory // _MEMORY_PER_THREAD) if asked else 1
        self._memory = max(_LEAST_MEMORY, threads * _MEMORY_PER_THREAD)
        self._connection = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,  # that would be a download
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
        self._scanned: list[tuple[Scanned, Split]] = []
        self._profiles: list[DatasetProfile] = []
        self._overlaps: list[Overlap] = []
        self._cancelled = False
        self._activity = ""

    def add(self, name: str, sources: Sequence[Source], choices: Choices, split: Split = "train") -> None:
        """Count what is wrong within a dataset, and what it shares with those on the other side of the split."""
        with self._explained(name):
            data, held_out = self._scan(name, sources, choices), split == "held_out"
            self._activity = f"Counting in {name}"
            self._memory = max(self._memory, min(self._most_memory, data.rows * _MEMORY_PER_ROW))
            self._connection.execute(f"SET memory_limit = '{self._memory // _MIB}MiB'")
            if not (held_out and self._asked):
                profile = counting.profile(self._connection, data, held_out, self._keep_cells)
                if data.plan.label and not held_out:
                    draw = functools.partial(self._scanner.draw, sources, data.plan)
                    profile.predictors = predictors(data.plan, draw)
                self._profiles.append(profile)
            for other, other_split in self._scanned:
                # A run that logs one file for both may split it afterwards.
                is_comparable = other.plan is data.plan and (self._asked or _files(other) != _files(data))
                if {split, other_split} == {"train", "held_out"} and is_comparable:
                    train, test = (other, data) if held_out else (data, other)
                    self._overlaps.append(counting.overlap(self._connection, train, test))
            self._scanned.append((data, split))

    def _scan(self, name: str, sources: Sequence[Source], choices: Choices) -> Scanned:
        """By the first dataset's plan if it has the same inputs, because only then can the two be compared."""
        if self._scanned:
            first = self._scanned[0][0]
            data = self._scanner.scan(name, sources, first.plan)
            lacking = [repr(column.name) for column in first.plan.inputs if column in data.absent]
            own_label = choices.label not in (None, first.plan.label.name if first.plan.label else None)
            if not lacking and (self._asked or not own_label):
                return data
            if self._asked:
                raise InputError(
                    f"{name} lacks {listed(lacking)}, an input of {first.name}. "
                    "Name the inputs that both have with --input-column."
                )
        return self._scanner.scan(name, sources, choices)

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
        """What is being done, and the percentage of it, if known. For another thread to call."""
        percent = self._connection.query_progress() if hasattr(self._connection, "query_progress") else -1
        return self._activity, percent if percent >= 0 and self._activity.startswith("Reading") else None

    def cancel(self) -> None:
        """Makes `add` raise soon. For another thread to call."""
        self._cancelled = True
        with contextlib.suppress(duckdb.Error):  # it may have been closed by now
            self._connection.interrupt()

    def evidence(self) -> Data:
        facts = {profile.name: _describe(profile) for profile in self._profiles}
        return Data(
            facts=facts
            | {
                each.held_out: counted(each.rows, "held-out row")
                for each in self._overlaps
                if each.held_out not in facts
            },
            asked=self._asked,
            datasets=list(self._profiles),
            overlaps=list(self._overlaps),
        )

    def close(self) -> None:
        self._connection.close()
        self._scratch.cleanup()


def _files(data: Scanned) -> list[str]:
    return [name for _, name in data.starts]


def _describe(profile: DatasetProfile) -> str:
    def quoted(names: Sequence[str]) -> str:
        return listed([repr(name) for name in names], 4)

    label = "no label column found" if profile.label is None else f"label {profile.label!r}"
    label += " (guessed)" * (profile.label_from in ("name", "position"))
    inputs = f"input {quoted(profile.inputs)}" + " (guessed)" * (profile.inputs_from != "user")
    ignored = [f"{quoted(profile.ignored)} taken as row id"] if profile.ignored else []
    return "; ".join([counted(profile.rows, "row"), label, inputs, *ignored])
