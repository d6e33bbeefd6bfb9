"""`mlflow-doctor review`, with recorded replies in the place of a model."""

import json

import pytest

from tests.dry_run.review import scripts
from tests.dry_run.review.test_replies import REPLIES
from tests.support import cli, flagged, stored_json


@pytest.fixture
def review(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = scripts.laid_out(tmp_path, scripts.RANKING)
    return lambda *options: cli("review", *options, "--", *command)


def replying(name):
    return f"--reviewer=cat {REPLIES / name}.txt"


def test_with_no_reviewer_the_listing_is_printed_and_nothing_is_sent(review):
    done = review()
    assert "gain = relevance / np.log2(ranks + 3)" in done.stdout
    assert (done.exit_code, "Sending" in done.stderr) == (0, False)


def test_a_listing_never_replaces_another_file(review, tmp_path):
    assert review("--listing", "train.py").exit_code == 2
    assert (tmp_path / "train.py").read_text() == scripts.RANKING


def test_fixes_are_tried_and_printed_and_no_file_changes(review, tmp_path):
    done = review(replying("found"), "--try-fixes", "--json-out", "out.json", "--fail-on", "warning")
    assert done.exit_code == 1 and "lines of your code to the program `cat" in done.stderr, done.stderr
    assert "+    gain = relevance / np.log2(ranks + 2)" in done.stdout
    assert (tmp_path / "train.py").read_text() == scripts.RANKING

    (report,) = json.loads((tmp_path / "out.json").read_text())["runs"]
    outcomes = {
        each["location"]: (each["severity"], each["evidence"][1]["observation"]) for each in report["diagnoses"]
    }
    assert outcomes["train.py:9"][0] == "warning" and "eval_score is" in outcomes["train.py:9"][1]
    assert outcomes["train.py:22"] == ("info", "nothing changed in 1 evaluation")
    assert "IndexError" in outcomes["train.py:26"][1]


def test_a_reply_stays_text_and_is_never_above_a_warning(review, tmp_path):
    done = review(replying("markup"), "--html", "out.html")
    assert done.exit_code == 0 and "WARNING suspected-mistake" in done.stdout and "opinion" in done.stdout
    assert "\x1b" not in done.stdout and "[bold red]" in done.stdout
    page = (tmp_path / "out.html").read_text()
    assert "&lt;script&gt;alert" in page and "<img src=x" not in page


def test_a_reviewer_that_fails_is_never_a_pass(review):
    done = review(replying("prose"), "--format", "json", "--fail-on", "never")
    assert (done.exit_code, json.loads(done.stdout)["runs"]) == (2, [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--try-fixes"], "need --reviewer or --model"),
        (["--reviewer=cat", "--try-fixes", "--in-place"], "never run with --in-place"),
        (["--reviewer=cat", "--model=small"], "not both"),
        (["--reviewer=cat", "--write"], "needs --run"),
        (["--reviewer='cat"], "No closing quotation"),
    ],
)
def test_wrong_usage_is_refused(options, words, review):
    done = review(*options)
    assert done.exit_code == 2 and words in done.stderr


def test_a_run_adds_its_curves_and_is_written_to_only_when_asked(review, client, tmp_path):
    run_id = client.create_run("0", run_name="gone-wrong").info.run_id
    for step in range(4):
        client.log_metric(run_id, "loss", 2.5 + step, step=step)
    client.set_terminated(run_id)

    assert review(replying("found"), "--run", "gone-wrong", "--listing", "ran.md").exit_code == 0
    assert "loss: 2.5 at step 0" in (tmp_path / "ran.md").read_text()
    assert client.get_run(run_id).data.tags["doctor.rules"] == ""

    review(replying("found"), "--run", run_id, "--write")
    cli("scan", "--run", run_id, "--force")
    stored = [stored_json(client, run_id), stored_json(client, run_id, "evidence.json")]
    assert "suspected-mistake" in flagged(stored[0]) and "np.log2" not in json.dumps(stored)


def test_the_skill_names_only_options_that_exist():
    text = cli("skill").stdout
    assert text.startswith("---\nname: mlflow-doctor\ndescription: ")
    commands = [each.partition(" -- ")[0].split() for each in text.split("`") if each.startswith("mlflow-doctor ")]
    assert len(commands) > 5
    for _, name, *words in commands:
        usage = cli(name, "--help").stdout
        assert all(word in usage for word in words if word.startswith("--"))
