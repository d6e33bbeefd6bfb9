"""What a comparison needs to know of one run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlflow_doctor.analysis.curves.objective import is_reinforcement_learning
from mlflow_doctor.analysis.invariants.kinds import ANY, KINDS, clause
from mlflow_doctor.analysis.invariants.references import measured
from mlflow_doctor.core.curves import ADVERSARIES
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.evidence.forward import ForwardOnlyPass, InputScale
from mlflow_doctor.core.evidence.loop import LoopRecord
from mlflow_doctor.core.evidence.time import Stretch, TimeBudget
from mlflow_doctor.core.roles import is_of_validation, words_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.scores import score_direction
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import number

BASELINES = "baselines"
"""The kind of evidence that holds the profile of each reference run."""
Key = tuple[str, str]
"""The kind of a difference, and its name."""

_TAGS = {
    "mlflow.source.git.commit": ("commit", "commit"),
    "mlflow.source.git.branch": ("commit", "branch"),
}
_TIME_WORDS = frozenset({"time", "seconds", "secs", "ms", "duration", "runtime"})


@dataclass(frozen=True)
class RunProfile:
    name: str
    finished: bool
    losses: Mapping[str, Series]
    """By role. A loss whose level says nothing, such as a GAN's, is left out."""
    scores: Mapping[str, Series]
    clock: Series
    """The series whose timestamps show the speed."""
    step_time: Series
    settings: Mapping[Key, str]
    """Values that differ as soon as they are not equal."""
    amounts: Mapping[Key, float]
    """Measurements, which differ only if one is much larger than the other."""
    diagnoses: Sequence[Diagnosis] | None
    """The warnings or worse, or None if the run was not judged."""
    budget: Stretch | None = None
    """Where its loop's time went."""


def profile_of(
    run: Run, name: str, diagnoses: Sequence[Diagnosis] | None, datasets: Mapping[str, str] | None = None
) -> RunProfile:
    """`datasets` describes each dataset that was logged to the run, by its context."""
    settings = {("param", key): value for key, value in run.params.items()}
    settings |= {key: run.tags[tag] for tag, key in _TAGS.items() if tag in run.tags}
    settings |= {("data", context): text for context, text in (datasets or {}).items()}
    settings |= dict(_machine(run.machine)) | dict(_data(run.observed("data"))) | dict(_loop(run.loop_record))
    if rates := run.series("lr").finite():
        settings["loop", "highest learning rate"] = number(float(rates.values.max()))
    warnings = None if diagnoses is None else [each for each in diagnoses if each.severity > Severity.INFO]
    return RunProfile(
        name,
        run.finished,
        _losses(run, warnings or ()),
        _scores(run),
        run.series("loss") or run.series("eval_loss"),
        run.series("step_time"),
        {key: without_secrets(value) for key, value in settings.items()},  # A difference is cut short.
        dict(_amounts(run)),
        warnings,
        next((each.whole for each in run.measurements(TimeBudget, required=False)), None),
    )


def _losses(run: Run, diagnoses: Sequence[Diagnosis]) -> dict[str, Series]:
    losses = {role: series for role in ("eval_loss", "loss") if (series := run.series(role))}
    if "loss" not in losses:
        return losses
    loss = losses["loss"]
    # The Trainer logs a loss of 0 once the model is NaN, which must not pass for a good result.
    steps = [each.step for each in diagnoses if each.rule == "non-finite" and each.severity is Severity.CRITICAL]
    if steps and steps[0] is not None:
        losses["loss"] = replace(loss, values=np.where(loss.steps >= steps[0], np.nan, loss.values))
    elif run.curves.part(loss) & ADVERSARIES or is_reinforcement_learning(run):
        del losses["loss"]
    return losses


def _scores(run: Run) -> dict[str, Series]:
    losses = {run.series(role).name for role in ("loss", "eval_loss")}
    scores = {series.name: series for role in ("eval_score", "train_score") for series in run.all_series(role)}
    for name, summary in run.metrics.items():
        # Of a score with no role, only the last value is kept. In training that would be one batch's.
        is_result = is_of_validation(name) or summary.count == 1
        if is_result and name not in scores and name not in losses and score_direction(words_of(name)):
            scores[name] = run.series(name) or Series(name, np.zeros(1, np.int64), np.array([summary.last]))
    return scores


def _machine(machine: Mapping[str, Any] | None) -> Iterator[tuple[Key, str]]:
    if machine:
        yield from ((("package", name), version) for name, version in machine.get("packages", {}).items())
        for label, text in machine.get("facts", {}).items():
            if label in ("GPUs", "Driver", "CPU cores", "Memory", "Python"):
                yield ("package" if label == "Python" else "hardware", label), text
        if machine.get("environment") is not None:
            yield ("hardware", "OMP_NUM_THREADS"), machine["environment"].get("OMP_NUM_THREADS", "not set")


def _data(data: Mapping[str, Any] | None) -> Iterator[tuple[Key, str]]:
    for dataset in reversed(data["datasets"]) if data else ():
        split = "held-out" if dataset["held_out"] else "training"
        yield ("data", f"{split} rows"), str(dataset["rows"])
        yield ("data", f"{split} inputs"), ", ".join(dataset["inputs"])
        if dataset["classes"]:
            yield ("data", f"{split} classes"), str(len(dataset["classes"]))


def _loop(loop: LoopRecord | None) -> Iterator[tuple[Key, str]]:
    if loop is None:
        return
    yield from ((("loop", name), value) for name, value in measured(loop).items())
    if loop.devices:
        yield ("hardware", "device"), ", ".join(sorted({device.partition(":")[0] for device in loop.devices}))
    if loop.epochs:
        yield ("loop", "epochs"), str(loop.epochs)
    for fact in loop.all(Fact):
        kind = KINDS.get(fact.question)
        counts = {answer: tally.count for answer, tally in fact.answers.items() if kind and answer not in kind.neutral}
        if kind and counts and not kind.slack and fact.question != "device":
            usual = max(counts, key=counts.__getitem__)
            wordings = {**kind.broken, **kind.held}
            name = f"{fact.question.replace('_', ' ')} {fact.subject}".strip()
            is_worded = usual in wordings or ANY in wordings
            yield ("loop", name), clause(wordings, fact.subject, usual) if is_worded else usual


def _amounts(run: Run) -> Iterator[tuple[Key, float]]:
    if loop := run.loop_record:
        if (scale := loop.first(InputScale)) and scale.samples:
            yield (
                ("data", f"size of the inputs of {scale.layer or 'the model'}"),
                max(size for _, size in scale.samples),
            )
        if passes := [each.end - each.start for each in loop.all(ForwardOnlyPass) if each.end]:
            yield ("time", "seconds in one evaluation"), min(passes)
    readings = (run.observed("usage") or {}).get("readings", {})
    if busy := [v for name, values in readings.items() if "gpu_percent" in name for v in values if v is not None]:
        yield ("time", "mean GPU use, in percent"), float(np.mean(busy))
    for name, summary in run.metrics.items():
        if _TIME_WORDS.intersection(words_of(name)) and summary.role != "step_time":
            yield ("time", name), summary.last if summary.only_last else summary.mean
