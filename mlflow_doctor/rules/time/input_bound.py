"""The rule input-bound."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity, location_of
from mlflow_doctor.core.evidence.time import DATA, Stretch, TrainingLoader
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, duration
from mlflow_doctor.rules.loop import reading
from mlflow_doctor.rules.time.budget import TimeRule, part_of, per_step, trusted_budget

_STARTING_SHARE = 1 / 3
"""With this share of the wait at the start of epochs, starting the workers is worth avoiding."""
_FEWEST_LOOKS = 5
"""Fewer readings of the stack could land anywhere."""
_MOST_WORKERS = 16
"""More seldom help, and each holds a copy of the dataset."""
_FEWEST_WORKERS = 2
_MOST_WORKERS_A_CORE = 2


@dataclass
class InputBound(TimeRule):
    """The loop spends much of its time waiting for its DataLoader.

    The model idles while samples are read, decoded or augmented. On a GPU, only the part of the wait in which the
    GPU had nothing left to do counts. One long pause, such as filling a shuffle buffer, does not.

    The advice follows from the loader's settings and the cores that the job may use. With no workers, the line of
    the dataset at which the time is spent is named too.

    No stack is read inside a worker, so with workers only the dataset's method is named. The same minutes may also
    count for `straggler`, as when one rank is slow because of its loader.

    Bad:

        loader = DataLoader(images, batch_size=64)

    Mended:

        loader = DataLoader(images, batch_size=64, num_workers=8, persistent_workers=True, pin_memory=True)
    """

    rule = "input-bound"
    explains = ("gpu-idle",)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        budget = trusted_budget(run)
        loader = run.evidence.get(TrainingLoader) or reading.skip(run, "no DataLoader feeds the loop", "loaders")
        if not self.is_bound_by(budget, DATA):
            return
        whole = budget.whole
        lost = whole.seconds[DATA]
        is_on_gpu = budget.clock == "cuda"
        yield self.diagnose(
            Severity.WARNING,
            f"The loop waits for its DataLoader {lost / whole.total:.0%} of the time",
            explanation=f"A loader that kept up would save {part_of(lost, whole.total)}.",
            confidence=0.95,
            evidence=[per_step(whole, DATA), _place(loader), _settings(loader, is_on_gpu)],
            suggestions=list(_advice(run, loader, whole, is_on_gpu)),
            lost_seconds=lost,
            location=location_of(_usual_place(loader)),
        )


def _usual_place(loader: TrainingLoader) -> str:
    """Return where the loop was most often seen waiting, or nothing if it was seen too seldom."""
    if sum(loader.places.values()) < _FEWEST_LOOKS:
        return ""
    return max(loader.places, key=loader.places.__getitem__)


def _place(loader: TrainingLoader) -> Evidence:
    """Return the line at which the loop was most often seen waiting, or else the code that reads the samples."""
    place = _usual_place(loader)
    if place:
        looks = sum(loader.places.values())
        return Evidence(place, f"the loop was here in {loader.places[place]} of {looks} looks while it waited")
    if loader.workers:
        return Evidence(loader.reader, "samples are read here, in the workers")
    return Evidence(loader.reader, "samples are read here")


def _settings(loader: TrainingLoader, is_on_gpu: bool) -> Evidence:
    text = f"num_workers={loader.workers}, persistent_workers={loader.is_persistent}"
    if is_on_gpu:
        text += f", pin_memory={loader.is_pinned}"
    if loader.cores:
        text += f"; {loader.cores:.3g} cores for this process"
    return Evidence("DataLoader", text)


def _advice(run: Run, loader: TrainingLoader, whole: Stretch, is_on_gpu: bool) -> Iterator[str]:
    def setting(name: str, value: object) -> str:
        trainer = f"TrainingArguments(dataloader_{name}={value})"
        return reading.in_its_words(run, f"DataLoader({name}={value})", trainer=trainer)

    workers = loader.workers
    restarts_workers = workers and not loader.is_persistent and loader.passes > 1
    if restarts_workers and loader.starting_seconds > _STARTING_SHARE * whole.seconds[DATA]:
        cost = f"starting {loader.passes:,} epochs took {duration(loader.starting_seconds)}"
        yield f"Keep the workers between epochs, since {cost}: {setting('persistent_workers', True)}."

    cores = max(1, int(loader.cores or _MOST_WORKERS))
    needed = _workers_needed(workers, whole)
    most = min(cores, max(_MOST_WORKERS, 2 * workers))
    wanted = min(max(needed, _FEWEST_WORKERS), most)
    if wanted > workers:
        yield f"Load batches in {counted(wanted, 'worker')}: {setting('num_workers', wanted)}."
    elif workers > _MOST_WORKERS_A_CORE * cores:
        crowded = f"{workers} workers share {counted(cores, 'core')}"
        yield f"{crowded}. Unless they wait for a network, use fewer: {setting('num_workers', cores)}."
    if needed > wanted:
        yield (
            f"Make {loader.reader} cheaper, or get more cores: decode, resize or tokenise once and cache the result, "
            "and keep the data on a local disk."
        )
    if is_on_gpu and not loader.is_pinned:
        yield f"Copy batches to the GPU sooner: {setting('pin_memory', True)}."


def _workers_needed(workers: int, whole: Stretch) -> int:
    """Return how many workers would keep up with the model.

    Each worker makes a batch in `workers` steps' time, and together they must make one while the model computes.
    """
    waited = whole.seconds[DATA]
    loading = workers * whole.total or waited
    computing = max(whole.total - waited, waited / _MOST_WORKERS)
    return math.ceil(loading / computing)
