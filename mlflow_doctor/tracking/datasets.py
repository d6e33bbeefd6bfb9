"""Checks the datasets that a script gives to `mlflow.log_input`, in the background.

The client that writes to the store sees only a dataset's description. So one wrapper notes which dataset a
description was made from, and another hands that dataset to the collector of the run that it is logged to.

A dataset from `mlflow.data.from_pandas`, or a `MetaDataset` whose source is a local file, is checked, and its `targets`
names the label. A context such as `validation` or `test` makes it an evaluation set. With no context its name decides,
and it is for training by default. Datasets that autologging records are left alone.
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
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from mlflow_doctor.collect.dataset.columns import Choices, Split
from mlflow_doctor.collect.dataset.sources import Frame, Source, find_files, is_dataset_name, open_file
from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.collect.machine.disks import local_path
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.data import Data
from mlflow_doctor.core.evidence.measurement import Measurement, Missing
from mlflow_doctor.core.roles import is_of_validation
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.core.threads import run_in_background
from mlflow_doctor.engine.notices import harmless, say_once

if TYPE_CHECKING:
    from mlflow.data.dataset import Dataset
    from mlflow.entities import Dataset as Description
    from mlflow.entities import DatasetInput

    from mlflow_doctor.collect.dataset.inspector import Inspector

MOST_DATASETS = 8
CLOSING_WAIT = 3.0
_CANCEL_ATTEMPTS = 20
_CANCEL_WAIT = 0.1
_HELD_OUT_CONTEXTS = ("val", "eval", "test", "dev", "hold", "held")
_OF_ANOTHER_KIND = "is neither a pandas DataFrame nor a local CSV, JSON Lines or Parquet file"
_UNFINISHED = "had not been checked to the end"
_SAMPLES = "the search for leaks in a sample of the rows"
_UNSAMPLED = "had not ended"

_collectors: weakref.WeakValueDictionary[str, DatasetCollector] = weakref.WeakValueDictionary()
_working: weakref.WeakSet[DatasetCollector] = weakref.WeakSet()
_described: dict[int, weakref.ref[Dataset]] = {}
"""The dataset behind each description that is alive, by the description's `id`."""


class _Job(NamedTuple):
    name: str
    sources: Callable[[], list[Source]]
    label: str | None
    split: Split
    location: str


class DatasetCollector(Collector):
    """Inspects the datasets of one run, one after another, in a thread that lives while there are any."""

    name = Data.kind

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._jobs: deque[_Job] = deque()
        self._seen: dict[tuple[str, str], str] = {}
        """The name that we gave each dataset, by its digest and its context."""
        self._inspector: Inspector | None = None
        self._thread: threading.Thread | None = None
        self._data: Data | None = None
        self._unchecked: dict[str, str] = {}
        """Why a dataset is not checked, by its name."""
        self._is_working = False
        self._stopped = False
        self._cancelled = False

    def start(self) -> None:
        self._stopped = False
        self._cancelled = False
        _install()
        _collectors[self._context.source] = self

    def stop(self) -> None:
        _collectors.pop(self._context.source, None)
        with self._lock:
            self._stopped = True
            if not self._is_working:
                self._close()

    def collect(self, wait: bool) -> list[Measurement]:
        thread = self._thread
        if wait and thread:
            thread.join(CLOSING_WAIT)
            if self._stopped:
                self.cancel()
        unchecked = dict(self._unchecked)
        found: list[Measurement] = []
        if self._data:
            found.append(replace(self._data, facts=self._data.facts | unchecked))
        if unchecked:
            reason = "; ".join(f"{name} {why}" for name, why in unchecked.items())
            found.append(Missing(Data.kind, reason, may_hide_fault=self._gave_up(unchecked.values())))
        return found

    def _gave_up(self, reasons: Iterable[str]) -> bool:
        """Return whether a dataset of a kind that we read was left out for good."""
        expected = {_OF_ANOTHER_KIND, _UNSAMPLED}
        if not self._stopped:
            expected.add(_UNFINISHED)
        return not expected.issuperset(reasons)

    def cancel(self) -> None:
        """End the work now. A thread that is inside DuckDB when the interpreter ends can abort the process."""
        self._cancelled = True
        self._jobs.clear()
        for _ in range(_CANCEL_ATTEMPTS):
            if not (self._thread and self._thread.is_alive()):
                return
            inspector = self._inspector
            if inspector:
                inspector.cancel()
            self._thread.join(_CANCEL_WAIT)

    def offer(self, dataset: Dataset, description: Description, context: str) -> None:
        """Queue a dataset to be checked. This runs in the user's thread, so it only takes note."""
        if (description.digest, context) in self._seen:
            return
        if not context and any(digest == description.digest for digest, _ in self._seen):
            return  # It would be taken for a second dataset, and leak into itself.
        if len(self._seen) >= MOST_DATASETS:
            self._unchecked["any further dataset"] = f"is past the limit of {MOST_DATASETS} for a run"
            return
        name = self._name_for(description, context)
        self._seen[description.digest, context] = name
        sources = _sources(name, dataset, description)
        if sources is None:
            self._unchecked[name] = _OF_ANOTHER_KIND
            return
        self._unchecked[name] = _UNFINISHED
        split = _split(context, description.name)
        job = _Job(name=name, sources=sources, label=_label(dataset), split=split, location=user_line())
        with self._lock:
            self._jobs.append(job)
            was_working = self._is_working
            self._is_working = True
        if not was_working:
            _working.add(self)
            self._thread = run_in_background(self._work, "mlflow-doctor-data")

    def _name_for(self, description: Description, context: str) -> str:
        """Return a name that tells the dataset from the others of this run."""
        name = description.name
        if context:
            name += f" ({context})"
        if name in self._seen.values():
            name += f" {description.digest}"
        return name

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
            if not self._jobs:  # A short run should at least get the counts of all its datasets.
                self._examine_samples()
                self._context.request_check()

    def _check_next(self) -> None:
        job = None
        try:
            job = self._jobs.popleft()
            from mlflow_doctor.collect.dataset.inspector import Inspector

            self._inspector = self._inspector or Inspector(asked=False, keep_cells=self._context.config.store_examples)
            # Nobody is there to correct a guess, so a label has to be named, or to have a label's name.
            choices = Choices(job.label, guess_freely=False)
            self._inspector.add(job.name, job.sources(), choices, job.split, job.location)
            self._data = self._inspector.evidence()
            self._unchecked[_SAMPLES] = _UNSAMPLED
            del self._unchecked[job.name]
        except Exception as error:
            reraise_if_from_signal()
            if job and not self._cancelled:
                self._unchecked[job.name] = f"could not be checked: {describe(error)}"
                say_once(f"the dataset {job.name} {self._unchecked[job.name]}")

    def _examine_samples(self) -> None:
        if self._inspector is None or self._cancelled or _SAMPLES not in self._unchecked:
            return
        try:
            self._inspector.examine_samples()
            self._data = self._inspector.evidence()
        except Exception as error:
            reraise_if_from_signal()
            if self._cancelled:
                return
            reason = f"could not be checked: {describe(error)}"
            self._unchecked["a sample of the rows"] = reason
            say_once(f"a sample of a dataset's rows {reason}")
        del self._unchecked[_SAMPLES]

    def _close(self) -> None:
        inspector = self._inspector
        self._inspector = None
        if inspector:
            inspector.close()


def _sources(name: str, dataset: Dataset, description: Description) -> Callable[[], list[Source]] | None:
    """Return a function that opens the dataset, or None if it is of no kind that we can read."""
    kinds = {kind.__name__ for kind in type(dataset).__mro__}
    if "PandasDataset" in kinds:
        frame = Frame(name, dataset.df)
        return lambda: [frame]
    if "MetaDataset" not in kinds:
        return None  # Of an array that was cut from a file, the file says nothing.
    path = local_path(json.loads(description.source).get("uri"))
    if not path or not (is_dataset_name(path) or os.path.isdir(path)):
        return None
    absolute = Path(path).absolute()
    return lambda: [open_file(file) for file in find_files([absolute])]


def _label(dataset: Dataset) -> str | None:
    targets = getattr(dataset, "targets", None)
    if targets is None:
        return None
    return str(targets)


def _split(context: str, name: str) -> Split:
    if context.lower().startswith(_HELD_OUT_CONTEXTS) or (not context and is_of_validation(name)):
        return "held_out"
    if not context or context.lower().startswith("train"):
        return "train"
    return "other"


@functools.cache
def _install() -> None:
    """Put the two wrappers in place, once in a process."""
    from mlflow.data.dataset import Dataset
    from mlflow.tracking._tracking_service.client import TrackingServiceClient

    to_description = Dataset._to_mlflow_entity
    log_inputs = TrackingServiceClient.log_inputs

    @functools.wraps(to_description)
    def noting(dataset: Dataset) -> Description:
        description = to_description(dataset)
        if _collectors and _is_users_call(sys._getframe(1)):
            with harmless("noting a dataset"):
                weakref.finalize(description, _described.pop, id(description), None)
                _described[id(description)] = weakref.ref(dataset)
        return description

    @functools.wraps(log_inputs)
    def handing_over(client: TrackingServiceClient, *args: Any, **kwargs: Any) -> Any:
        result = log_inputs(client, *args, **kwargs)
        with harmless("noting a dataset"):
            _hand_over(*args, **kwargs)
        return result

    Dataset._to_mlflow_entity = noting
    TrackingServiceClient.log_inputs = handing_over
    atexit.register(_cancel_all)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_collectors.clear)


def _is_users_call(caller: FrameType) -> bool:
    """Return whether the user had a dataset described, directly or through `mlflow.log_input`.

    Autologging describes whatever array it meets, without its labels, on each fit. `log_metric(dataset=)` logs its
    dataset with no context, so nothing tells which split that is.
    """
    if caller.f_code.co_name == "_log_inputs_for_metrics_if_necessary":
        return False
    calling_module = caller.f_globals.get("__name__", "")
    return calling_module == "mlflow.tracking.fluent" or not calling_module.startswith("mlflow.")


def _hand_over(run_id: str, datasets: Sequence[DatasetInput] | None = None, *_args: object, **_kwargs: object) -> None:
    """Offer each dataset that was logged to the collector of its run. The arguments are those of `log_inputs`."""
    collector = _collectors.get(run_id)
    if not collector:
        return
    for logged in datasets or ():
        reference = _described.get(id(logged.dataset))
        if not reference:
            continue
        dataset = reference()
        if dataset is not None:
            tags = {tag.key: tag.value for tag in logged.tags or ()}
            collector.offer(dataset, logged.dataset, str(tags.get("mlflow.data.context", "")))


def _cancel_all() -> None:
    for collector in list(_working):
        collector.collect(wait=True)  # Its run may still be open, and be closed after this.
        collector.cancel()
