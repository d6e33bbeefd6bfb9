"""The built-in sections of a report: the time, the machine, the data, the fits and the training loop."""

from __future__ import annotations

from collections.abc import Iterator

from mlflow_doctor.analysis.sweep import Sweep
from mlflow_doctor.core.evidence.data import Data
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import Machine
from mlflow_doctor.core.evidence.rows import Evaluation, Fit
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.evidence.updates import OptimizerSteps, ParameterGroup
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.text import counted, number
from mlflow_doctor.render.time_sections import time_sections

_MOST_OPTIMIZERS = 8
_MOST_PARAMS = 6
_MOST_FITS = 12


def built_in_sections(report: Report) -> Iterator[Section]:
    """Yield each section for which the report's run has evidence."""
    if report.run is None:
        return
    yield from time_sections(report)
    evidence = report.run.evidence
    for title, found in (("Machine", evidence.get(Machine)), ("Data", evidence.get(Data))):
        if found and found.facts:
            yield Section(title, facts=found.facts)
    if Fit in evidence:
        yield Section("Fits", table=_fit_table(evidence))
    if LoopCounts in evidence:
        yield Section("Training loop", facts=_loop_facts(evidence), table=_parameter_table(evidence))


def sweep_section(sweep: Sweep) -> Section:
    """Return the table of a sweep's trials, with the params that the best of them had."""
    varied = sweep.varied[:_MOST_PARAMS]
    metrics = []
    if sweep.objective:
        metrics.append(sweep.objective.metric)
    rows: list[list[object]] = [["Run", "State", *metrics, *varied]]
    for trial in sweep.trials:
        results = [trial.metrics.get(metric, "") for metric in metrics]
        params = [trial.params.get(param, "") for param in varied]
        rows.append([trial.name or trial.run_id, trial.state, *results, *params])
    ranges = " ".join(f"{sentence}." for sentence in sweep.ranges)
    return Section(
        "Nested runs, best first",
        text=ranges or "No param's values clearly part good runs from poor ones.",
        facts={f"Best {param}": value for param, value in sweep.best_params.items()},
        table=rows,
    )


def _fit_table(evidence: EvidenceStore) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = [("Model", "Line", "Rows", "Columns", "Rows scored")]
    for fit in evidence.all(Fit)[-_MOST_FITS:]:
        scored = [f"{each.rows:,}" for each in evidence.all(Evaluation) if each.fit == fit.number and each.has_labels]
        rows.append((fit.model, fit.location, fit.rows, fit.columns, "; ".join(scored)))
    return rows


def _loop_facts(evidence: EvidenceStore) -> dict[str, str]:
    loop = evidence[LoopCounts]
    steps = (
        f"{counted(loop.steps, 'optimizer step')} and {counted(loop.backwards, 'backward call')}, "
        f"of which {counted(loop.sampled_steps, 'step')} were examined"
    )
    model = counted(loop.parameter_count, "parameter")
    if loop.devices:
        model += f" on {', '.join(loop.devices)}"
    if loop.world_size > 1:
        model += f", in {loop.world_size} processes"
    facts = {"Steps": steps, "Model": model}
    for position, optimizer in enumerate(evidence.all(OptimizerSteps)[:_MOST_OPTIMIZERS], 1):
        label = "Optimizer"
        if position > 1:
            label += f" {position}"
        facts[label] = f"{optimizer.name} at a rate of {number(optimizer.rate)}"
        schedulers = ", ".join(scheduler.name for scheduler in optimizer.schedulers)
        if schedulers:
            facts[label] += f", with {schedulers}"
    return facts


def _parameter_table(evidence: EvidenceStore) -> list[tuple[object, ...]]:
    groups = evidence.all(ParameterGroup)
    if not groups:
        return []
    rows: list[tuple[object, ...]] = [("Parameters such as", "Tensors", "Size", "Type", "State")]
    for group in groups:
        example = next(iter(group.names), "")
        rows.append((example, group.tensors, group.size, group.dtype, group.state))
    return rows
