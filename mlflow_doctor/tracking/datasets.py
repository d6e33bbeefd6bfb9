"""Checks the datasets that a script gives to `mlflow.log_input`, in the background.

The client that writes to the store sees only a dataset's description. So one wrapper notes which dataset a
description was made from, and another hands that dataset to the collector of the run that it is logged to.
"""

from __future__ import annotations

import atexit
import functools
import json
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mlflow_doctor.collect.dataset.columns import Choices, Split
from mlflow_doctor.collect.dataset.sources import Frame, Source, find_files, is_dataset_name, open_file
from mlflow_doctor.collect.machine.disks import local_path
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.data import Data
from mlflow_doctor.core.evidence.measurement import Measurement, Missing
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.core.threads import run_in_background
from mlflow_doctor.engine.notices import harmless, say_once

if TYPE_CHECKING:
    from mlflow_doctor.collect.dataset.inspector import Inspector

MOST_DATASETS = 8
CLOSING_WAIT = 3.0

_collectors: weakref.WeakValueDictionary[str, DatasetCollector] = weakref.WeakValueDictionary()
_working: weakref.WeakSet[DatasetCollector] = weakref.WeakSet()
_described: dict[int, weakref.ref[Any]] = {}
"""The dataset behind each description that is alive, by the description's `id`."""


class _Job(NamedTuple):
    name: str
    sources: Callable[[], list[Source]]
    label: str | None
    split: Split


class DatasetCollector(Collector):
    name = Data.kind

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._jobs: deque[_Job] = deque()
        self._seen: dict[tuple[str, str], str] = {}
        self._inspector: Inspector | None = None
        self._thread: threading.Thread | None = None
        self._data: Data | None = None
        self._unchecked: dict[str, str] = {}
        self._is_working = self._stopped = self._cancelled = False

    def start(self) -> None:
        self._stopped = self._cancelled = False
        _install()
        _collectors[self._context.source] = self

    def stop(self) -> None:
        _collectors.pop(self._context.source, None)
        with self._lock:
            self._stopped = True
            if not self._is_working:
                self._close()

    def collect(self, wait: bool) -> list[Measurement]:
        if wait and (thread := self._thread):
            thread.join(CLOSING_WAIT)
            if self._stopped:
                self.cancel()
        unchecked = dict(self._unchecked)
        found: list[Measurement] = []
        if self._data:
            found.append(replace(self._data, facts=self._data.facts | unchecked))
        if unchecked:
            found.append(Missing(Data.kind, "; ".join(f"{name} {why}" for name, why in unchecked.items())))
        return found

    def cancel(self) -> None:
        """A thread that is inside DuckDB when the interpreter ends can abort the process."""
        self._cancelled = True
        self._jobs.clear()
        for _ in range(20):
            if not (self._thread and self._thread.is_alive()):
                return
            if inspector := self._inspector:
                inspector.cancel()
            self._thread.join(0.1)

    def offer(self, dataset: Any, description: Any, context: str) -> None:
        """In the user's thread, so it only takes note."""
        if (description.digest, context) in self._seen or len(self._seen) >= MOST_DATASETS:
            return
        name = description.name + (f" ({context})" if context else "")
        name += f" {description.digest}" * (name in self._seen.values())
        self._seen[description.digest, context] = name
        sources = _sources(name, dataset, description)
        if sources is None:
            self._unchecked[name] = "is neither a pandas DataFrame nor a local CSV, JSON Lines or Parquet file"
            return
        self._unchecked[name] = "had not been checked to the end"
        targets = getattr(dataset, "targets", None)
        with self._lock:
            self._jobs.append(_Job(name, sources, None if targets is None else str(targets), _split(context)))
            must_start, self._is_working = not self._is_working, True
        if must_start:
            _working.add(self)
            self._thread = run_in_background(self._work, "mlflow-doctor-data")

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._is_working = False
                    if self._stopped:
                        self._close()
                    return
            self._check_next()
            self._context.request_check()

    def _check_next(self) -> None:
        job = None
        try:
            job = self._jobs.popleft()
            from mlflow_doctor.collect.dataset.inspector import Inspector

            self._inspector = self._inspector or Inspector(asked=False, keep_cells=self._context.config.store_examples)
            # Nobody is there to correct a guess, so a label has to be named, or to have a label's name.
            self._inspector.add(job.name, job.sources(), Choices(job.label, guess_freely=False), job.split)
            self._data = self._inspector.evidence()
            del self._unchecked[job.name]
        except Exception as error:
            reraise_if_from_signal()
            if job and not self._cancelled:
                self._unchecked[job.name] = f"could not be checked: {describe(error)}"
                say_once(f"the dataset {job.name} {self._unchecked[job.name]}")

    def _close(self) -> None:
        inspector, self._inspector = self._inspector, None
        if inspector:
            inspector.close()


def _sources(name: str, dataset: Any, description: Any) -> Callable[[], list[Source]] | None:
    kinds = {kind.__name__ for kind in type(dataset).__mro__}
    if "PandasDataset" in kinds:
        frame = Frame(name, dataset.df)
        return lambda: [frame]
    # Of an array that was cut from a file, the file says nothing.
    path = local_path(json.loads(description.source).get("uri")) if "MetaDataset" in kinds else None
    if not path or not (is_dataset_name(path) or os.path.isdir(path)):
        return None
    absolute = Path(path).absolute()
    return lambda: [open_file(file) for file in find_files([absolute])]


def _split(context: str) -> Split:
    if context.lower().startswith(("val", "eval", "test", "dev", "hold", "held")):
        return "held_out"
    return "train" if context.lower().startswith("train") or not context else "other"


@functools.cache
def _install() -> None:
    from mlflow.data.dataset import Dataset
    from mlflow.tracking._tracking_service.client import TrackingServiceClient

    to_description, log_inputs = Dataset._to_mlflow_entity, TrackingServiceClient.log_inputs

    @functools.wraps(to_description)
    def noting(dataset: Any) -> Any:
        description = to_description(dataset)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        # Autologging describes whatever array it meets, without its labels, on each fit.
        if _collectors and (caller == "mlflow.tracking.fluent" or not caller.startswith("mlflow.")):
            with harmless("noting a dataset"):
                weakref.finalize(description, _described.pop, id(description), None)
                _described[id(description)] = weakref.ref(dataset)
        return description

    @functools.wraps(log_inputs)
    def handing_over(client: Any, *args: Any, **kwargs: Any) -> Any:
        result = log_inputs(client, *args, **kwargs)
        with harmless("noting a dataset"):
            _hand_over(*args, **kwargs)
        return result

    Dataset._to_mlflow_entity, TrackingServiceClient.log_inputs = noting, handing_over
    atexit.register(_cancel_all)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_collectors.clear)


def _hand_over(run_id: str, datasets: Any = None, *_: Any, **__: Any) -> None:
    if collector := _collectors.get(run_id):
        for logged in datasets or ():
            reference = _described.get(id(logged.dataset))
            if reference and (dataset := reference()) is not None:
                tags = {tag.key: tag.value for tag in logged.tags or ()}
                collector.offer(dataset, logged.dataset, str(tags.get("mlflow.data.context", "")))


def _cancel_all() -> None:
    for collector in list(_working):
        collector.collect(wait=True)  # Its run may still be open, and be closed after this.
        collector.cancel()
