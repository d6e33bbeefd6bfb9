"""`mlflow-doctor accept`."""

from __future__ import annotations

import click

from mlflow_doctor.cli.main import complain
from mlflow_doctor.cli.options import output_options_failing_on, tracking_uri_option
from mlflow_doctor.cli.output import Output
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.tracking.connect import connect
from mlflow_doctor.tracking.run_names import find_run


@click.command()
@click.argument("run")
@click.argument("rule")
@click.option("--reason", default="", metavar="TEXT", help="Why it is all right. It is shown with the finding.")
@click.option("--undo", is_flag=True, help="Let the finding count again.")
@tracking_uri_option
@output_options_failing_on("never")
def accept(run: str, rule: str, reason: str, undo: bool, tracking_uri: str | None, output: Output) -> None:
    """Accept what RULE found in RUN. It stays in the report, and no longer fails scan or gate.

    RUN is an id, the start of one, a name or a link. The warnings that the finding led to are accepted with it. A
    critical symptom is not, and neither is a later, worse finding of the same rule.
    """
    reason = reason.strip()
    if undo == bool(reason):
        raise click.UsageError("Give either --reason TEXT or --undo.")
    RuleSet(Config.load())  # A mistyped setting fails here, before anything is written.
    try:
        client = connect(tracking_uri)

        from mlflow_doctor.tracking import accepting
        from mlflow_doctor.tracking.scan import Scanner, reports_for_itself

        found = find_run(client, run)
        if undo:
            accepting.withdraw(client, found, rule)
        else:
            accepting.accept(client, found, rule, reason)
        found = find_run(client, found.info.run_id)
    except InputError as error:
        output.error(run, str(error))
        output.finish()

    scanner = Scanner(client, Config.load(), Config.overrides({}), force=True, keeps_run=output.html is not None)
    scanned = scanner.scan(found)
    if scanned.error:
        output.error(run, f"The tag was changed, but {scanned.error}")
    if scanned.report:
        output.show(scanned.report)
        if undo and rule in scanned.report.accepted_rules:
            complain(f"{rule} is still accepted, by the project's settings or with its cause.")
    if reports_for_itself(found):
        complain("The run is still going. Its own process updates the stored verdict, at the latest as it ends.")
    output.finish()
