"""`mlflow-doctor gate`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NoReturn

import click

from mlflow_doctor.cli.main import complain
from mlflow_doctor.cli.options import output_options_failing_on, settings_options, tracking_uri_option
from mlflow_doctor.cli.output import Output
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.text import listed, printable
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.render.gate import GateAnswer
from mlflow_doctor.render.markdown import results_as_markdown
from mlflow_doctor.render.results import ERROR, Result
from mlflow_doctor.tracking.connect import connect


@click.command()
@click.argument("model_uri")
@tracking_uri_option
@settings_options
@output_options_failing_on("warning")
def gate(model_uri: str, tracking_uri: str | None, settings: dict[str, Any], output: Output) -> None:
    """Fail unless the run behind a model is healthy. Put it in front of a promotion.

    MODEL_URI is models:/NAME/VERSION, models:/NAME@ALIAS, models:/MODEL_ID, a link from the UI, or a run's id or
    name. A run that nobody has judged is judged first. One that cannot be checked, has failed, was interrupted or is
    still going does not pass. A finding that has been accepted does not count.
    """
    RuleSet(Config.load(settings))  # A mistyped setting fails here, before the slow import of MLflow.
    try:
        client = connect(tracking_uri)

        from mlflow_doctor.tracking.gate import judge_model
        from mlflow_doctor.tracking.scan import Scanner

        overrides = Config.overrides(settings)
        scanner = Scanner(client, Config.load(), overrides, keeps_run=output.html is not None)
        report = judge_model(scanner, model_uri)
    except InputError as error:
        output.error(model_uri, str(error))
        _finish(output, GateAnswer(model_uri, has_passed=False, reason="it could not be judged"), reports=[])

    output.show(report)
    doubt = _doubt(report)
    has_passed = not output.has_failed and (doubt is None or not output.can_fail)
    if doubt and output.format == "json":  # The other formats hold the answer.
        complain(f"{model_uri} cannot be called healthy: {doubt}.")
    _finish(output, GateAnswer(model_uri, has_passed, _reason(report, doubt, has_passed)), [report])


def _finish(output: Output, answer: GateAnswer, reports: Sequence[Report]) -> NoReturn:
    """Give the answer in each format, and exit. In JUnit it is a test of its own, beside that of the run."""
    if answer.has_passed or output.can_fail:  # Otherwise an error fails the command, and this test would pass.
        output.add_result(f"gate {answer.model}", answer.status, str(answer))
    if output.is_text:
        output.console.print(printable(f"{answer}."), style="bold", soft_wrap=True)
    page = None
    if output.html:
        from mlflow_doctor.render import html

        page = html.page(*reports, errors=output.errors, gate=answer)
    results = [Result.of(report, not answer.has_passed) for report in reports]
    results += [Result(each["source"], ERROR, each["error"], has_failed=True) for each in output.errors]
    output.finish(page, f"{answer.as_markdown()}\n\n{results_as_markdown(results)}", gate=asdict(answer))


def _reason(report: Report, doubt: str | None, has_passed: bool) -> str:
    """Return why the gate passed or failed."""
    objections = []
    if report.flagged_rules:
        objections.append(f"its run was flagged for {listed(report.flagged_rules)}")
    if doubt:
        objections.append(doubt)
    elif report.gaps:
        objections.append("its training was not fully checked")
    if objections and has_passed:
        return f"{' and '.join(objections)}, which --fail-on lets pass"
    if objections:
        return " and ".join(objections)
    if report.accepted_rules:
        return f"what was found in its run has been accepted ({listed(report.accepted_rules)})"
    return "its run is healthy"


def _doubt(report: Report) -> str | None:
    """Return why a run cannot pass, whatever its findings."""
    if not report.finished:
        return "its run is still going"
    if report.label in ("failed", "killed") and "crashed" not in report.accepted_rules:
        return f"MLflow lists its run as {report.run_status}"
    if report.ending == "interrupted":
        return "its run was interrupted"
    if report.status == "unknown":
        return "its training was not checked"
    return None
