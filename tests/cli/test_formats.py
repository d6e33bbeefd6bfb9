"""The short text, Markdown, JUnit and GitHub's annotations, through the commands."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from mlflow_doctor import Diagnosis, Evidence, Report, Severity
from mlflow_doctor.core.report import Skip
from mlflow_doctor.render.console import Style, describe
from mlflow_doctor.render.wording import remarks_on
from tests.support import cli

HOSTILE = "::stop-commands::x ##[error] <b>*a*</b> 50%,\x1b[2J\uffff"
STEP = Diagnosis(
    "missing-zero-grad",
    Severity.CRITICAL,
    "Gradients are never cleared",
    explanation="They add up.",
    step=4,
    evidence=[Evidence(f"layer {number}", "reused") for number in range(9)],
    suggestions=["Call zero_grad.", "Or this.", "Or that."],
    location="train.py:2",
)


def symptom(number):
    return Diagnosis(f"symptom-{number}", Severity.WARNING, "It climbs", explained_by=STEP.rule)


def info(number):
    return Diagnosis(f"info-{number}", Severity.INFO, "It has levelled off")


REPORTS = {
    "healthy": Report(
        "healthy", diagnoses=list(map(info, range(9))), passed=["plateau"], skipped=[Skip("a", "no GPU")]
    ),
    "broken": Report("broken", diagnoses=[STEP, *map(symptom, range(9))], notes=["a note"] * 9),
    "doubtful": Report("doubtful", diagnoses=[Diagnosis("plateau", Severity.WARNING, "It is flat")]),
    "unchecked": Report("unchecked", skipped=[Skip("future-leak", "the time ran out", limits_verdict=True)]),
    "empty": Report("empty", judged=False),
    "hostile": Report(HOSTILE, diagnoses=[Diagnosis("x", Severity.CRITICAL, HOSTILE, suggestions=[HOSTILE])]),
}


@pytest.fixture
def show(tmp_path, monkeypatch):
    """Runs `show` on some of the reports, in the folder `job` of a checkout."""
    (tmp_path / "job").mkdir()
    (tmp_path / "job/train.py").write_text("import torch\n    optimizer.step()\n")
    monkeypatch.chdir(tmp_path / "job")

    def run(names, *options):
        path = tmp_path / "saved.json"
        path.write_text(json.dumps({"runs": [REPORTS[name].to_dict() for name in names.split()]}))
        return cli("show", path, *options)

    return run


@pytest.fixture
def job_summary(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    (tmp_path / "summary.md").write_text("An earlier command's.\n")
    return tmp_path / "summary.md"


@pytest.mark.parametrize(("name", "most_lines"), [("healthy", 6), ("broken", 18)])
def test_a_report_is_short_however_much_it_holds(show, name, most_lines):
    assert len(show(name).stdout.splitlines()) <= most_lines


def test_verbose_leaves_nothing_out(show):
    printed = show("healthy broken", "--verbose").stdout
    assert all(words in printed for words in ("info-8", "symptom-8", "layer 8", "Or that.", "no GPU", "plateau"))


def test_a_skip_shows_only_if_it_limits_the_verdict(show):
    printed = show("healthy unchecked").stdout
    assert "no GPU" not in printed
    assert printed.count("the time ran out") == 1


def test_a_stored_report_gives_the_place_and_not_todays_source(show):
    printed = show("broken").stdout
    assert "train.py:2: CRITICAL missing-zero-grad at step 4" in printed
    assert "optimizer.step()" not in printed


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("    token = tokens[0]", "token = tokens[0]"),
        ("login(password='hunter2hunter2')", "login(password='***')"),
        ("step()  # \x1b[2J", "step()  # \\x1b[2J"),
    ],
)
def test_a_line_of_source_is_shown_as_text_and_without_secrets(code, shown, tmp_path):
    (tmp_path / "train.py").write_text(code)
    found = Diagnosis("rule", Severity.WARNING, "Wrong", location=f"{tmp_path}/train.py:1")
    assert describe(found, Style(shows_source=True)).splitlines()[1] == f"  1 | {shown}"


@pytest.mark.parametrize("location", ["missing.py:3", "train.py:999", "<string>:1", "a layer"])
def test_a_place_without_source_is_still_named(show, location):
    found = Diagnosis("rule", Severity.WARNING, "Wrong", location=location)
    heading, problem = describe(found, Style(shows_source=True)).splitlines()
    assert heading.startswith(f"{location}: WARNING")
    assert problem == "  Wrong"


def test_markdown_puts_the_worst_first_with_its_place_and_change(show):
    done = show("healthy broken", "--format", "markdown")
    assert done.exit_code == 1
    assert done.stdout.splitlines()[:4] == [
        "**mlflow-doctor: critical** · broken",
        "",
        "- **train.py:2**: critical **missing-zero-grad** at step 4: Gradients are never cleared",
        "  - Try: Call zero_grad.",
    ]


@pytest.mark.parametrize(
    ("fail_on", "outcomes"),
    [
        ("critical", ["system-out", "failure", "system-out", "failure", "skipped"]),
        ("warning", ["system-out", "failure", "failure", "failure", "skipped"]),
        ("never", ["system-out", "system-out", "system-out", "skipped", "skipped"]),
    ],
)
def test_a_junit_test_fails_exactly_if_it_fails_the_command(show, fail_on, outcomes):
    done = show("healthy broken doubtful unchecked empty", "--format", "junit", "--fail-on", fail_on)
    (suite,) = ElementTree.fromstring(done.stdout)
    assert [case[0].tag for case in suite] == outcomes
    assert (suite.get("tests"), suite.get("failures")) == ("5", str(outcomes.count("failure")))
    assert done.exit_code == int("failure" in outcomes)
    assert (suite[1].get("file"), suite[1].get("line")) == ("train.py", "2")


def test_an_unreadable_input_is_an_error_in_junit(tmp_path):
    done = cli("analyze", tmp_path / "missing.csv", "--format", "junit")
    assert done.exit_code == 2
    assert "missing.csv" in ElementTree.fromstring(done.stdout).find(".//error").get("message")


def test_a_worse_run_fails_in_junit_and_has_a_table_in_markdown(tmp_path):
    for name, floor in (("new", 1.0), ("old", 0.2)):
        rows = [f"{step},{floor + 2 * 0.95**step}" for step in range(200)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["step,loss", *rows]))
    arguments = ["compare", tmp_path / "new.csv", tmp_path / "old.csv", "--fail-on", "warning", "--format"]
    assert "against" in ElementTree.fromstring(cli(*arguments, "junit").stdout).find(".//testcase[failure]").get("name")
    assert "| loss | 1 | 0.2 | worse |" in cli(*arguments, "markdown").stdout


def test_github_gets_annotations_at_the_line_and_a_summary_beside_clean_json(show, job_summary):
    done = show("healthy broken unchecked", "--format", "json")
    assert len(json.loads(done.stdout)["runs"]) == 3
    first, second = done.stderr.splitlines()
    assert first == (
        "::error file=job/train.py,line=2,title=missing-zero-grad in broken"
        "::Gradients are never cleared%0ACall zero_grad."
    )
    assert second.startswith("::error title=mlflow-doctor%3A unchecked::Not fully checked")
    assert job_summary.read_text().startswith("An earlier command's.\n**mlflow-doctor: critical**")


def test_the_lines_of_several_runs_are_not_laid_on_this_checkout(show, job_summary):
    first, second = show("doubtful broken").stderr.splitlines()
    assert first.startswith("::error title=missing-zero-grad in broken::")
    assert second == "::warning title=plateau in doubtful::It is flat"


def test_an_accepted_symptom_is_listed_with_its_own_reason():
    nan = Diagnosis("non-finite", Severity.CRITICAL, "NaN", explained_by=STEP.rule, accepted="it recovers")
    inherited = replace(symptom(1), accepted="meant")
    report = Report(diagnoses=[replace(STEP, accepted="meant"), nan, inherited])
    first, second = remarks_on(report)
    assert first.startswith("Accepted (meant): train.py:2")
    assert second == "Accepted (it recovers): non-finite: NaN"


def test_an_edited_file_is_read_again(tmp_path):
    found = Diagnosis("rule", Severity.WARNING, "Wrong", location=f"{tmp_path}/train.py:1")
    for code in ("old()", "newer()"):
        (tmp_path / "train.py").write_text(code)
        assert code in describe(found, Style(shows_source=True))


def test_a_summary_that_cannot_be_written_costs_one_line(show, job_summary, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "/no/such/folder/summary.md")
    done = show("healthy")
    assert done.exit_code == 0
    assert done.stderr.startswith("mlflow-doctor: Cannot add to the job's summary")


@pytest.mark.parametrize("output_format", ["text", "markdown", "junit"])
def test_users_text_stays_text(show, job_summary, output_format):
    done = show("hostile", "--format", output_format)
    (annotation,) = done.stderr.splitlines()
    assert "50%25%2C" in annotation
    for text in (done.stdout, annotation, job_summary.read_text()):
        assert not any(words in text for words in ("::stop-commands::", "##[", "\x1b[2J"))
    assert "<b>" not in job_summary.read_text()
    if output_format == "junit":
        assert "<b>*a*</b>" in ElementTree.fromstring(done.stdout).find(".//failure").text
