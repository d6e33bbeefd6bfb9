"""`mlflow-doctor gate`."""

from __future__ import annotations

from typing import Any

import click

from mlflow_doctor.cli.main import complain
from mlflow_doctor.cli.options import output_options_failing_on, settings_options, tracking_uri_option
from mlflow_doctor.cli.output import Output
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.text import printable
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.tracking.connect import connect


@click.command()
@click.argument("model_uri")
@tracking_uri_option
@settings_options
@output_options_failing_on("warning")
def gate(model_uri: str, tracking_uri: str | None, settings: dict[str, Any], output: Output) -> None:
    """Fail unless the run behind a model is healthy. Put it in front of a promotion.

    MODEL_URI is models:/NAME/VERSION, models:/NAME@ALIAS, models:/MODEL_ID, a link from the UI, or a run's id or
    name. A run that nobody has judged is judged first. One that cannot be checked, has failed or is still going does
    not pass. A finding that has been accepted does not count.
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
    else:
        output.show(report)
        doubt = _doubt(report)
        if doubt:
            complain(f"{model_uri} cannot be called healthy: {doubt}.")
            output.add_objection(model_uri, "critical", f"It cannot be called healthy: {doubt}")
        if output.is_text:
            outcome = "does not pass" if output.has_failed else "passes"
            output.console.print(printable(f"{model_uri} {outcome}."), style="bold", soft_wrap=True)
    output.finish()


def _doubt(report: Report) -> str | None:
    """Return why a run cannot pass, whatever its findings."""
    if not report.finished:
        return "its run is still going"
    if report.label in ("failed", "killed") and "crashed" not in report.accepted_rules:
        return f"MLflow lists its run as {report.run_status}"
    if report.status == "unknown":
        return "its training was not checked"
    return None
