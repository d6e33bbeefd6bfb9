import json

import pytest

from mlflow_doctor import __version__
from mlflow_doctor.engine.registry import registry
from tests.curves import changed, falling
from tests.support import cli, cli_json


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    curves = {
        "good": falling(100),
        "spiky": changed(falling(100), 60, 50),
        "bad": changed(falling(100), 99, float("nan")),
    }
    for name, values in curves.items():
        (tmp_path / f"{name}.csv").write_text("step,loss\n" + "".join(f"{s},{v}\n" for s, v in enumerate(values)))
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("good.csv", 0),
        ("spiky.csv", 0),
        ("spiky.csv --fail-on warning", 1),
        ("good.csv bad.csv", 1),
        ("bad.csv --fail-on never", 0),
        ("bad.csv --ignore non-finite", 0),
        ("bad.csv --select plateau,loss-spike", 0),
        ("good.csv --set loss-spike.ratio=1.01 --fail-on warning", 1),
        ("bad.csv missing.csv", 2),
        ("good.csv --select nonfinite", 2),
        ("good.csv --fail-on sometimes", 2),
    ],
)
def test_exit_status(logs, arguments, status):
    assert cli("analyze", *arguments.split()).exit_code == status


def test_one_unreadable_input_does_not_stop_the_others(logs):
    result = cli("analyze", "missing.csv", "./bad.csv", ".", "--format", "json")
    output = json.loads(result.stdout)
    assert [report["source"] for report in output["runs"]] == ["./bad.csv", "bad.csv", "good.csv", "spiky.csv"]
    assert [error["source"] for error in output["errors"]] == ["missing.csv"]
    assert result.stderr.count("\n") == 1


def test_text_has_the_diagnosis_a_sparkline_and_what_was_not_checked(logs):
    printed = cli("analyze", "bad.csv").stdout
    assert "bad.csv: CRITICAL (score 0.50)" in printed
    assert "█" in printed
    assert "▁!" in printed
    assert "overfitting, split-mismatch (no validation loss was logged)" in cli("analyze", "bad.csv", "-v").stdout


def test_a_saved_report_is_shown_again(logs):
    saved = cli_json("analyze", "bad.csv", "spiky.csv", "--json-out", "out.json", "--html", "out.html")
    assert json.loads((logs / "out.json").read_text()) == saved == cli_json("show", "out.json")
    assert (logs / "out.html").read_text().count('<section class="report"') == 2
    (logs / "one.json").write_text(json.dumps(saved["runs"][1]), encoding="utf-8-sig")
    assert "WARNING loss-spike at step 60" in cli("show", "one.json").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid JSON"), ("[]", "no schema_version"), ('{"schema_version": 9}', "Upgrade"),
     ('{"schema_version": 1}', "not a whole report"), ("[" * 10**5, "not valid JSON")],
    ids=range(5),
)  # fmt: skip
def test_show_names_what_is_wrong(logs, text, message):
    (logs / "report.json").write_text(text)
    result = cli("show", "report.json")
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_users_text_stays_text_in_the_terminal(logs):
    (logs / "odd.jsonl").write_text(json.dumps({"step": 1, "[red]\x1b[2J:smile: loss": float("nan")}))
    printed = cli("analyze", "odd.jsonl").stdout
    assert ("\x1b" in printed, "[red]\\x1b[2J:smile: loss" in printed) == (False, True)


def test_preflight_writes_the_same_page(logs):
    (logs / "data.csv").write_text("text,label\n" + "the same words,1\n" * 50 + "other words,0\n" * 50)
    cli("preflight", "--dataset", "data.csv", "--html", "page.html")
    page = (logs / "page.html").read_text()
    assert "<code>duplicate-rows</code>" in page.partition("</header>")[0]
    assert "Do this first" in page


def test_rules_and_explain_come_from_the_docstrings():
    listing = cli_json("rules")["rules"]
    assert [entry["rule"] for entry in listing] == list(registry().rules)
    assert all(entry["summary"].endswith(".") for entry in listing)
    assert "built-in" in cli("rules").stdout
    explained = cli("explain", "loss-spike").stdout
    assert "The loss jumped far beyond its noise." in explained
    assert "`window = 50`: How many earlier points" in explained
    assert "Did you mean 'loss-spike'?" in cli("explain", "spike-loss").stderr + cli("explain", "los-spike").stderr


def test_version_and_a_mistyped_command():
    assert __version__ in cli("--version").stdout
    assert "Did you mean 'analyze'?" in cli("analyse").stderr
