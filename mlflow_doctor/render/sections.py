"""The built-in sections of a report: the time, the machine, the data and the training loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from mlflow_doctor.analysis.sweep import Sweep
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.text import counted, number
from mlflow_doctor.render.time_sections import time_sections

_MOST_OPTIMIZERS, _MOST_PARAMS = 8, 6


def built_in_sections(report: Report) -> Iterator[Section]:
    if report.run is None:
        return
    yield from time_sections(report)
    for kind in ("machine", "data"):
        if facts := (report.run.observed(kind) or {}).get("facts"):
            yield Section(kind.capitalize(), facts=facts)
    if report.run.loop:
        yield _loop(report.run.loop)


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


def _loop(loop: Mapping[str, Any]) -> Section:
    devices = f" on {', '.join(loop['devices'])}" if loop["devices"] else ""
    processes = f", in {loop['world_size']} processes" if loop["world_size"] > 1 else ""
    facts = {
        "Steps": f"{counted(loop['steps'], 'optimizer step')} and {counted(loop['backwards'], 'backward call')}, "
        f"of which {counted(loop['sampled_steps'], 'step')} were examined",
        "Model": counted(loop["parameter_count"], "parameter") + devices + processes,
    }
    for position, optimizer in enumerate(loop["optimizers"][:_MOST_OPTIMIZERS], 1):
        schedulers = ", ".join(each["name"] for each in optimizer["schedulers"])
        label = "Optimizer" + f" {position}" * (position > 1)
        facts[label] = f"{optimizer['name']} at a rate of {number(float(optimizer['rate']))}"
        facts[label] += f", with {schedulers}" * bool(schedulers)
    rows = [
        ("".join(group["names"][:1]), group["tensors"], group["size"], group["dtype"], group["state"])
        for group in loop["parameters"]
    ]
    headings = [("Parameters such as", "Tensors", "Size", "Type", "State")] * bool(rows)
    return Section("Training loop", facts=facts, table=[*headings, *rows])
