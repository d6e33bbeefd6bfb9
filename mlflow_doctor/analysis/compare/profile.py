"""Reads from a run what a comparison needs to know of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PureWindowsPath

import numpy as np

from mlflow_doctor.analysis.compare.command import command_of, unlogged_options
from mlflow_doctor.analysis.curves.objective import is_reinforcement_learning
from mlflow_doctor.analysis.invariants.kinds import ANY, KINDS, clause
from mlflow_doctor.core.curves import ADVERSARIES
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.evidence.data import Data, LoggedDatasets
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.evidence.forward import ForwardOnlyPass, InputScale
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import Machine, Usage
from mlflow_doctor.core.evidence.references import Key, RunProfile
from mlflow_doctor.core.evidence.source import Source
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.evidence.time import TimeBudget
from mlflow_doctor.core.evidence.updates import OptimizerSteps, ParameterGroup
from mlflow_doctor.core.roles import is_of_validation, words_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.scores import score_direction
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import counted, number

COMPARED_ROLES = ("eval_loss", "eval_score", "loss", "train_score")
MEASURED_HYPERPARAMETERS = (
    "number of parameters",
    "batch size",
    "number of processes",
    "optimizer",
    "learning rate",
    "scheduler",
)
"""Those that the probe sees, whether or not they were logged."""
SCRIPT = ("script", "script")
"""The setting that a run has if its command line was recorded."""

_TAGS = {
    "mlflow.source.git.commit": ("commit", "commit"),
    "mlflow.source.git.branch": ("commit", "branch"),
}
_MACHINE_FACTS = {
    "GPUs": "hardware",
    "Driver": "hardware",
    "CPU cores": "hardware",
    "Memory": "hardware",
    "Python": "package",
}
_TIME_WORDS = frozenset({"time", "seconds", "secs", "ms", "duration", "runtime"})

Settings = Iterator[tuple[Key, str]]


def profile_of(run: Run, name: str, diagnoses: Sequence[Diagnosis] | None = None) -> RunProfile:
    """Return the profile of a run. `diagnoses` is None if it has not been judged."""
    if diagnoses is not None:
        diagnoses = [each for each in diagnoses if each.severity > Severity.INFO]
    source = run.evidence.get(Source) or Source()
    return RunProfile(
        name=name,
        finished=run.finished,
        losses=_losses(run, diagnoses or ()),
        scores=_scores(run),
        clock=run.series("loss") or run.series("eval_loss"),
        step_time=run.series("step_time"),
        settings={key: without_secrets(value) for key, value in _settings(run)},  # A difference is cut short.
        amounts=dict(_amounts(run)),
        diagnoses=diagnoses,
        budget=next((each.whole for each in run.evidence.all(TimeBudget)), None),
        command=command_of(run),
        uncommitted=[file.name for file in source.files if file.is_uncommitted],
        has_loop=LoopCounts in run.evidence,
    )


def _losses(run: Run, diagnoses: Sequence[Diagnosis]) -> dict[str, Series]:
    losses = {role: run.series(role) for role in ("eval_loss", "loss") if run.series(role)}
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


def _settings(run: Run) -> Settings:
    for name, value in run.params.items():
        yield ("param", name), value
    for name, value in unlogged_options(run).items():
        yield ("option", name), value
    for source in run.evidence.all(Source):
        for file in source.files:
            yield ("file", file.name), file.digest
        if source.program:  # A Windows path knows both kinds of slash.
            yield SCRIPT, PureWindowsPath(source.program[-1]).name
    for tag, key in _TAGS.items():
        if tag in run.tags:
            yield key, run.tags[tag]
    yield from _machine(run.evidence)
    yield from _data(run.evidence)
    yield from _loop(run.evidence)
    rates = run.series("lr").finite()
    if rates:
        yield ("loop", "highest learning rate"), number(float(rates.values.max()))


def _machine(evidence: EvidenceStore) -> Settings:
    machine = evidence.get(Machine)
    if machine is None:
        return
    for name, version in machine.packages.items():
        yield ("package", name), version
    for label, kind in _MACHINE_FACTS.items():
        if label in machine.facts:
            yield (kind, label), machine.facts[label]
    yield ("hardware", "OMP_NUM_THREADS"), machine.environment.get("OMP_NUM_THREADS", "not set")


def _data(evidence: EvidenceStore) -> Settings:
    for logged in evidence.all(LoggedDatasets):
        for context, names in logged.by_context.items():
            yield ("data", context), names
    for data in evidence.all(Data):
        for dataset in reversed(data.datasets):  # Of several in one split, the first counts.
            split = "training"
            if dataset.held_out:
                split = "held-out"
            yield ("data", f"{split} rows"), str(dataset.rows)
            yield ("data", f"{split} inputs"), ", ".join(dataset.inputs)
            if dataset.classes:
                yield ("data", f"{split} classes"), str(len(dataset.classes))


def _loop(evidence: EvidenceStore) -> Settings:
    loop = evidence.get(LoopCounts)
    if loop is None:
        return
    optimizer = evidence.get(OptimizerSteps)
    if optimizer:
        yield from _hyperparameters(loop, optimizer)
    yield from _models(evidence.all(ParameterGroup))
    if loop.devices:
        yield ("hardware", "device"), ", ".join(sorted({device.partition(":")[0] for device in loop.devices}))
    if loop.epochs:
        yield ("loop", "epochs"), str(loop.epochs)
    for fact in evidence.all(Fact):
        yield from _usual_answer(fact)


def _hyperparameters(loop: LoopCounts, optimizer: OptimizerSteps) -> Settings:
    schedulers = [f"{each.name} {each.horizon or ''}".strip() for each in optimizer.schedulers]
    found = {
        "number of parameters": loop.parameter_count,
        "batch size": loop.batch_size,
        "number of processes": loop.world_size,
        "optimizer": optimizer.name,
        "learning rate": optimizer.base_rate,
        "scheduler": " and ".join(schedulers) or "none",
    }
    for name in MEASURED_HYPERPARAMETERS:
        if found[name]:
            yield ("loop", name), str(found[name])


def _models(groups: Sequence[ParameterGroup]) -> Settings:
    """Yield the models with their numbers of tensors, which tell a change of depth from one of width."""
    tensors: Counter[str] = Counter()
    for group in groups:
        tensors[group.model or "no module"] += group.tensors
    if tensors:
        shapes = [f"{model} with {counted(count, 'tensor')}" for model, count in sorted(tensors.items())]
        yield ("loop", "model"), ", ".join(shapes)


def _usual_answer(fact: Fact) -> Settings:
    kind = KINDS.get(fact.question)
    if kind is None or kind.slack or fact.question == "device":
        return
    counts = {answer: tally.count for answer, tally in fact.answers.items() if answer not in kind.neutral}
    if not counts:
        return
    usual = max(counts, key=counts.__getitem__)
    wordings = {**kind.broken, **kind.held}
    if usual in wordings or ANY in wordings:
        usual = clause(wordings, fact.subject, usual)
    yield ("loop", f"{fact.question.replace('_', ' ')} {fact.subject}".strip()), usual


def _amounts(run: Run) -> Iterator[tuple[Key, float]]:
    scale = run.evidence.get(InputScale)
    if scale and scale.samples:
        largest = max(size for _, size in scale.samples)
        yield ("data", f"size of the inputs of {scale.layer or 'the model'}"), largest
    evaluations = [each.end - each.start for each in run.evidence.all(ForwardOnlyPass) if each.end]
    if evaluations:
        yield ("time", "seconds in one evaluation"), min(evaluations)
    percents = _gpu_percents(run.evidence.get(Usage))
    if percents:
        yield ("time", "mean GPU use, in percent"), float(np.mean(percents))
    for name, summary in run.metrics.items():
        if not _TIME_WORDS.intersection(words_of(name)) or summary.role == "step_time":
            continue
        if summary.only_last:
            yield ("time", name), summary.last
        else:
            yield ("time", name), summary.mean


def _gpu_percents(usage: Usage | None) -> list[float]:
    if usage is None:
        return []
    gauges = [values for name, values in usage.readings.items() if "gpu_percent" in name]
    return [value for values in gauges for value in values if value is not None]
