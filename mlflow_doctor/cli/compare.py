"""`mlflow-doctor compare`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mlflow_doctor.analysis.compare import answer
from mlflow_doctor.analysis.compare.profile import profile_of
from mlflow_doctor.cli.options import output_options, settings_options, tracking_uri_option
from mlflow_doctor.cli.output import Output
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import DoctorError, InputError
from mlflow_doctor.core.evidence.references import RunProfile
from mlflow_doctor.core.report import Report
from mlflow_doctor.engine.files import judge_file, only_log_in
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.engine.run_ids import is_link, is_run_id
from mlflow_doctor.render.markdown import comparison_as_markdown
from mlflow_doctor.tracking.run_names import NoSuchRun

if TYPE_CHECKING:
    from mlflow_doctor.tracking.comparing import StoredRuns


@click.command()
@click.argument("run")
@click.argument("baseline", required=False)
@click.option(
    "--experiment", "-e", "experiments", multiple=True, metavar="NAME|ID", help="Where run names are looked up."
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    metavar="SHARE",
    help="The gap that counts as noise, as a share of the baseline's result: 0.02. Default: what small seeds show.",
)
@tracking_uri_option
@settings_options
@output_options
def compare(
    run: str,
    baseline: str | None,
    experiments: tuple[str, ...],
    tolerance: float | None,
    tracking_uri: str | None,
    settings: dict[str, Any],
    output: Output,
) -> None:
    """Say whether RUN is better or worse than BASELINE, and why. Each is a log, or a run's id, name or link.

    Without BASELINE, it is the reference, or else the last healthy run of the same script. "Worse" counts as a
    warning for --fail-on.
    """
    sources = _Sources(tracking_uri, experiments, settings)
    being_read = run
    note = ""
    try:
        report, ours = sources.judge(run)
        if baseline is None:
            baseline, which = sources.baseline_for(run)
            note = f"The baseline is {which}."
        being_read = baseline
        other, theirs = sources.judge(baseline)
    except DoctorError as error:
        output.error(being_read, str(error))
        output.finish(comparison=None)
    if ours.name == theirs.name:
        ours = replace(ours, name=f"{ours.name} ({report.source[:8]})")
        theirs = replace(theirs, name=f"{theirs.name} ({other.source[:8]})")
    comparison = answer.compare(ours, theirs, tolerance, registry().direct_rules)
    output.add(report)
    output.add(other, counts=False)
    if comparison.verdict == "worse":
        output.add_result(f"{ours.name} against {theirs.name}", "warning", comparison.summary)
    elif comparison.verdict == "unknown":  # A guard in CI must not pass because nothing could be compared.
        output.error(run, f"{comparison.summary}.")
    if output.is_text:
        from mlflow_doctor.render.terminal import print_comparison

        print_comparison(output.console, comparison, note, output.verbose)
    page = None
    if output.html:
        from mlflow_doctor.render.html import comparison_page

        page = comparison_page(comparison, note)
    output.finish(page, comparison_as_markdown(comparison), comparison=comparison.to_dict())


class _Sources:
    """Logs and stored runs. The store is opened only if it is needed, since importing MLflow takes seconds."""

    def __init__(self, tracking_uri: str | None, experiments: Sequence[str], settings: Mapping[str, Any]) -> None:
        self._tracking_uri = tracking_uri
        self._experiments = experiments
        self._settings = settings
        self._rules = RuleSet(Config.load(settings))

    @cached_property
    def _store(self) -> StoredRuns:
        from mlflow_doctor.tracking.connect import connect

        client = connect(self._tracking_uri)
        from mlflow_doctor.tracking.comparing import StoredRuns

        return StoredRuns(client, self._experiments, self._settings)

    def _is_log(self, typed: str) -> bool:
        """Return whether this names a log. An output folder often has its run's name, so --experiment wants a file."""
        if self._experiments:
            return os.path.isfile(typed)
        return os.path.exists(typed)

    def judge(self, typed: str) -> tuple[Report, RunProfile]:
        if self._is_log(typed):
            report, *more = judge_file(only_log_in(Path(typed)), typed, self._rules, ())
            if more:
                raise InputError(f"{typed} holds {len(more) + 1:,} runs. Split it.")
            assert report.run is not None
            return report, profile_of(report.run, report.source, report.diagnoses)
        try:
            store = self._store
        except InputError as error:
            if is_run_id(typed) or is_link(typed):
                raise
            raise InputError(f"There is no file {typed}. {error}") from None
        try:
            return store.judge(store.find(typed))
        except NoSuchRun as error:
            raise InputError(f"There is no file {typed}. {error}") from None

    def baseline_for(self, typed: str) -> tuple[str, str]:
        if not self._is_log(typed):
            return self._store.baseline_for(self._store.find(typed))
        if not self._rules.config.reference:
            raise InputError(f"Name a second run or log to compare {typed} with, or give --reference.")
        return self._rules.config.reference[0], "the reference"
