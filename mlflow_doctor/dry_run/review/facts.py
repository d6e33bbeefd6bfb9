"""What a listing says before the code: the command, the settings, the model, the optimizer, and what was found."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlflow_doctor.collect.loop.values import spread
from mlflow_doctor.core.evidence.experiments import InitialLoss
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.secrets import data_without_secrets
from mlflow_doctor.core.text import counted, number
from mlflow_doctor.dry_run.review.privacy import Known
from mlflow_doctor.dry_run.trace.reading import Trace

_MOST_WEIGHTS = 40
_MOST_STEPS = 8
_MOST_CURVES = 12
_POINTS_OF_A_CURVE = 12
_LONGEST_CONFIGURATION = 120
_NEVER_DATA = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")


@dataclass
class Facts:
    """Writes the sections of a listing that come before the code."""

    command: Sequence[str]
    trace: Trace
    known: Known
    names_in_code: set[str]
    checked: Report | None
    """What `check` made of the script."""
    earlier_run: Report | None

    def sections(self) -> dict[str, list[str]]:
        found = {
            "Command": [shlex.join(self.command), *self._extent()],
            "Settings in force": [*self._settings(), *self._configurations()],
            "Model": list(self._model()),
            "Optimizer and schedule": list(self._optimizers()),
            "First losses": list(self._losses()),
            "What our rules found": list(_findings(self.checked)),
            "The run that went wrong": [*_findings(self.earlier_run), *_curves(self.earlier_run)],
        }
        return {title: lines for title, lines in found.items() if lines}

    def _extent(self) -> Iterator[str]:
        trace = self.trace
        steps = counted(trace.steps, "optimizer step")
        if trace.has_ended and trace.steps:
            yield f"It ran to its end, in {steps}."
        elif trace.has_ended:
            yield "It ran to its end."
        elif trace.steps:
            yield f"It was stopped after {steps}."
        else:
            yield "It was stopped."
        if trace.closing_step is not None:
            yield f"From step {trace.closing_step} on, each pass over a DataLoader was cut to a few batches."
        if trace.other_ranks:
            yield f"It ran on {len(trace.other_ranks) + 1} ranks."

    def _settings(self) -> Iterator[str]:
        """Yield the settings that the listed code reads, or that the command names."""
        command = " ".join(self.command).replace("-", "_")
        shown: dict[str, object] = {}
        for settings in self.trace.settings:
            for name, value in settings.values.items():
                is_relevant = name.rpartition(".")[2] in self.names_in_code or name in command
                if is_relevant and self._may_show(value, name in settings.may_be_data):
                    shown[name] = data_without_secrets(value, name)
        if shown:
            yield ", ".join(f"{name}={value!r}" for name, value in shown.items())

    def _may_show(self, value: object, may_be_data: bool) -> bool:
        if isinstance(value, str):
            return self.known.has_text(value)
        if may_be_data and isinstance(value, int | float):
            return self.known.has_number(value)
        return True

    def _configurations(self) -> Iterator[str]:
        for path, source in self.trace.sources.items():
            name = path.removeprefix(os.getcwd() + os.sep)
            lines = [line for line in source.text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
            is_in_command = name in " ".join(self.command)
            if path.endswith(_NEVER_DATA) and is_in_command and len(lines) <= _LONGEST_CONFIGURATION:
                yield from (f"{name}:", *lines)

    def _model(self) -> Iterator[str]:
        trained = {each for update in self.trace.updates for each, change in update.weights.items() if change.gradient}
        rows: Counter[tuple[str, tuple[int, ...], bool]] = Counter()
        for position, weight in enumerate(self.trace.weights):
            name = re.sub(r"\.\d+\.", ".*.", weight.name or "a parameter")
            full_name = " ".join(filter(None, [weight.model, name]))
            rows[full_name, weight.shape, position in trained] += 1
        if rows:
            sizes = [math.prod(weight.shape) for weight in self.trace.weights]
            yield f"{sum(sizes):,} weights, of which an optimizer trains {sum(sizes[each] for each in trained):,}."
        # A bias says nothing that its layer's weight does not.
        telling = [(row, count) for row, count in rows.items() if len(row[1]) > 1 or not row[2]]
        for (name, shape, is_trained), count in telling[:_MOST_WEIGHTS]:
            parts = [f"{name} {list(shape)}"]
            if count > 1:
                parts.append(f"{count} times")
            if not is_trained:
                parts.append("not trained")
            yield ", ".join(parts)
        if len(telling) > _MOST_WEIGHTS:
            yield f"and {len(telling) - _MOST_WEIGHTS} more"

    def _optimizers(self) -> Iterator[str]:
        groups: Counter[str] = Counter()
        rates = []
        for update in self.trace.updates[:_MOST_STEPS]:
            settings = [change.settings for change in update.weights.values() if change.settings]
            rates += [each["lr"] for each in settings[:1] if "lr" in each]
            if not update.step:
                groups.update(map(_group, settings))
        for group, count in groups.items():
            yield f"{group}, for {counted(count, 'tensor')}"
        if rates:
            yield f"Rates at the first updates: {', '.join(rates)}"
        if self.trace.updates and self.trace.updates[0].schedulers:
            yield f"Schedulers: {', '.join(self.trace.updates[0].schedulers)}"

    def _losses(self) -> Iterator[str]:
        by_line: dict[str, list[float]] = {}
        for update in self.trace.updates[:_MOST_STEPS]:
            for backward in update.backwards[:1]:
                by_line.setdefault(backward.place.line, []).append(backward.loss)
        for line, losses in by_line.items():
            yield f"At {line or 'backward'}: {', '.join(map(number, losses))}"
        if not self.checked or not self.checked.run:
            return
        for first in self.checked.run.measurements(InitialLoss, required=False):
            chance = f"chance among {first.classes:,} classes is {number(math.log(max(first.classes, 1)))}"
            yield f"As a plain {first.function}, the first is {number(first.value)}; {chance}."


def _group(settings: dict[str, str]) -> str:
    options = [f"{name}={value}" for name, value in settings.items() if name != "optimizer" and value != "False"]
    return f"{settings['optimizer']}({', '.join(options)})"


def _findings(report: Report | None) -> Iterator[str]:
    if report is None:
        return
    for each in report.diagnoses:
        yield " ".join(filter(None, [each.location, str(each)]))
    if not report.diagnoses:
        yield f"Nothing, by {counted(len(report.passed), 'check')}."


def _curves(report: Report | None) -> Iterator[str]:
    if not report or not report.run:
        return
    curves = sorted(report.run.curves, key=lambda each: each.role is None)
    for series in curves[:_MOST_CURVES]:
        chosen = spread(range(len(series)), _POINTS_OF_A_CURVE)
        points = [f"{number(series.values[each])} at step {int(series.steps[each])}" for each in chosen]
        yield f"{series.name}: {', '.join(points)}"
