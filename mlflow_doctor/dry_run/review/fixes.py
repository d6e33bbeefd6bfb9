"""Tries a proposed fix inside the isolation, and reports what it changed."""

from __future__ import annotations

import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlflow_doctor.core.evidence.review import FixTrial
from mlflow_doctor.core.report import Report
from mlflow_doctor.dry_run.diff.comparison import compare_runs
from mlflow_doctor.dry_run.diff.evaluation import Evaluations
from mlflow_doctor.dry_run.diff.sides import Command
from mlflow_doctor.dry_run.launch import Launch
from mlflow_doctor.dry_run.review.patches import Patch
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trouble import ScriptFailed

_COPY = "import shutil, sys; shutil.copyfile(*sys.argv[1:])"
_LAST_SHARE = 4
"""The loss is averaged over the last of this many parts of the compared steps."""


@dataclass
class FixTrials:
    """Runs the unfixed script once for each plan, however many fixes are tried."""

    launch: Launch
    listed: Trace
    checked: Report | None
    check: Callable[[Launch], Report | None]
    show: Callable[[str], None]
    _originals: dict[str, Trace] = field(default_factory=dict)

    def try_patch(self, patch: Patch | None) -> FixTrial:
        if patch is None:
            return FixTrial(failure="it could not be tried, as it is not Python that fits there")
        with tempfile.TemporaryDirectory(prefix="mlflow-doctor-") as folder:
            fixed_file = Path(folder, "fixed.py")
            fixed_file.write_text(patch.after, encoding="utf-8")
            fixed = replace(self.launch, first=[sys.executable, "-I", "-c", _COPY, str(fixed_file), patch.path])
            try:
                return self._try(fixed)
            except ScriptFailed as failure:
                return FixTrial(failure=f"it fails: {failure.trouble.exception or failure.trouble.summary}")

    def _try(self, fixed: Launch) -> FixTrial:
        command = Command("the fixed script", fixed, self.show)
        if not self.listed.updates:  # With no torch loop, only the scores can be compared.
            trace = command.trace(TracePlan(is_for_listing=True))
            evaluations = Evaluations(self.listed, trace, last_step=0)
            return FixTrial(evaluations=evaluations.count(), parting=evaluations.first_difference())

        traces: list[Trace] = []

        def trace_fixed(plan: TracePlan) -> Trace:
            traces.append(command.trace(plan))
            return traces[-1]

        found = compare_runs(self._trace_original, trace_fixed)
        trial = FixTrial(equal_steps=found.equal_steps, evaluations=found.evaluations, parting=found.parting)
        original = self._trace_original(TracePlan())
        updates = min(len(original.updates), len(traces[0].updates))
        trial.losses = [_last_loss(each, updates) for each in (traces[0], original)]
        if self.checked is not None and self.checked.flagged_rules:
            again = self.check(fixed)
            if again:
                trial.findings_gone = [rule for rule in self.checked.flagged_rules if rule in again.passed]
        return trial

    def _trace_original(self, plan: TracePlan) -> Trace:
        if repr(plan) not in self._originals:
            self._originals[repr(plan)] = Command("the script", self.launch, self.show).trace(plan)
        return self._originals[repr(plan)]


def _last_loss(trace: Trace, updates: int) -> float:
    count = max(1, updates // _LAST_SHARE)
    return statistics.fmean(trace.loss(number) for number in range(updates - count, updates))
