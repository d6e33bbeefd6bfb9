"""Each format of `gate` says whether it passed, as its exit status does."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support import cli, cli_json
from tests.tracking.helpers import BROKEN, HEALTHY, log_curve, stored_run


def running(client):
    run_id = client.create_run("0").info.run_id
    log_curve(client, run_id, HEALTHY, start_ms=client.get_run(run_id).info.start_time, every_ms=0)
    return run_id


def accepted(client):
    return stored_run(client, BROKEN, tags={"doctor.accept.non-finite": "known"})


@pytest.mark.parametrize(
    ("model", "fail_on", "status", "reason"),
    [
        (lambda client: stored_run(client, HEALTHY), "warning", 0, "its run is healthy"),
        (lambda client: stored_run(client, BROKEN), "warning", 1, "its run was flagged for non-finite"),
        (lambda client: stored_run(client, BROKEN), "never", 0, "which --fail-on lets pass"),
        (lambda client: stored_run(client, HEALTHY, status="KILLED"), "critical", 1, "lists its run as KILLED"),
        (accepted, "warning", 0, "has been accepted (non-finite)"),
        (running, "warning", 1, "its run is still going"),
        (running, "never", 0, "still going, which --fail-on lets pass"),
        (lambda client: "models:/<b>/1", "warning", 2, "it could not be judged"),
    ],
)
def test_every_format_gives_the_answer_of_the_exit_status(client, switched_off, model, fail_on, status, reason):
    command = ["gate", model(client), "--fail-on", fail_on]
    text = cli(*command, "--html", "gate.html")
    markdown = cli(*command, "--format", "markdown")
    junit = cli(*command, "--format", "junit")
    assert [text.exit_code, markdown.exit_code, junit.exit_code] == [status] * 3

    body = Path("gate.html").read_text().partition("<main>")[2]
    (outcome,) = ElementTree.fromstring(junit.stdout).findall(".//testcase")[-1]
    answers = [
        text.stdout.splitlines()[-1],
        markdown.stdout.splitlines()[0].strip("*"),
        re.sub("<.*?>", "", body).strip().splitlines()[0],
        outcome.get("message") or outcome.text,
    ]
    for answer in answers:
        assert answer.startswith("Gate failed" if status else "Gate passed") and reason in answer
    assert ("<failure" in junit.stdout, outcome.tag == "failure") == (bool(status), bool(status))
    answer = cli_json(*command)["gate"]
    assert answer["has_passed"] == (status == 0) and reason in answer["reason"]
    assert "<b>/1" not in body + markdown.stdout
