"""The built-in sections of a report: the time, the machine, the data and the training loop."""

from __future__ import annotations

from collections.abc import Iterator

from mlflow_doctor.analysis.sweep import Sweep
from mlflow_doctor.core.evidence.data import Data
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import Machine
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.evidence.updates import OptimizerSteps, ParameterGroup
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.text import counted, number
from mlflow_doctor.render.time_sections import time_sections

_MOST_OPTIMIZERS, _MOST_PARAMS = 8, 6


def built_in_sections(report: Report) -> Iterator[Section]:
    if report.run is None:
        return
    yield from time_sections(report)
    evidence = report.run.evidence
    for title, found in (("Machine", evidence.get(Machine)), ("Data", evidence.get(Data))):
        if found and found.facts:
            yield Section(title, facts=found.facts)
    if LoopCounts in evidence:
        yield _loop(evidence)


def sweep_section(sweep: Sweep) -> Section:
    objective, varied = sweep.objective, sweep.varied[:_MOST_PARAMS]
    rows = [
        [
            trial.name or trial.run_id,
            trial.state,
            *([trial.metrics.get(objective.metric, "")] if objective else []),
            *(trial.params.get(param, "") for param in varied),
        ]
        for trial in sweep.trials
    ]
    headings = ["Run", "State", *([objective.metric] if objective else []), *varied]
    text = " ".join(f"{each}." for each in sweep.ranges) or "No param's values clearly part good runs from poor ones."
    facts = {f"Best {param}": value for param, value in sweep.best_params.items()}
    return Section("Nested runs, best first", text, facts, [headings, *rows])


def _loop(evidence: EvidenceStore) -> Section:
    loop = evidence[LoopCounts]
    devices = f" on {', '.join(loop.devices)}" if loop.devices else ""
    processes = f", in {loop.world_size} processes" if loop.world_size > 1 else ""
    facts = {
        "Steps": f"{counted(loop.steps, 'optimizer step')} and {counted(loop.backwards, 'backward call')}, "
        f"of which {counted(loop.sampled_steps, 'step')} were examined",
        "Model": counted(loop.parameter_count, "parameter") + devices + processes,
    }
    for position, optimizer in enumerate(evidence.all(OptimizerSteps)[:_MOST_OPTIMIZERS], 1):
        schedulers = ", ".join(each.name for each in optimizer.schedulers)
        label = "Optimizer" + f" {position}" * (position > 1)
        facts[label] = f"{optimizer.name} at a rate of {number(optimizer.rate)}"
        facts[label] += f", with {schedulers}" * bool(schedulers)
    rows = [
        ("".join(group.names[:1]), group.tensors, group.size, group.dtype, group.state)
        for group in evidence.all(ParameterGroup)
    ]
    headings = [("Parameters such as", "Tensors", "Size", "Type", "State")] * bool(rows)
    return Section("Training loop", facts=facts, table=[*headings, *rows])
