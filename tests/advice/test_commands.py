"""The advice of the rules whose findings each bring their own command or patch, which is what is tried."""

import shlex
import subprocess

from tests.dry_run.review import scripts
from tests.dry_run.review.test_replies import REPLIES
from tests.support import cli, python_path, run_script, stored_json

RULES = ["environment-changed", "suspected-mistake"]
TRAINING = """
    import os
    import mlflow

    with mlflow.start_run() as run:
        for step, loss in enumerate([3.0, 2.0, 1.0, float(os.environ["LAST_LOSS"])]):
            mlflow.log_metric("loss", loss, step)
    print(run.info.run_id)
"""


def install(folder, pins):
    """Leave the metadata folders that pip would."""
    for pin in pins:
        name, version = pin.split("==")
        for old in folder.glob(f"{name}-*.dist-info"):
            old.rmdir()
        (folder / f"{name}-{version}.dist-info").mkdir()


def test_the_command_takes_every_package_back(client, tmp_path):
    site = tmp_path / "site"
    site.mkdir()

    def report(last_loss):
        done = run_script(TRAINING, tmp_path, PYTHONPATH=python_path(site), LAST_LOSS=last_loss)
        return stored_json(client, done.stdout.split()[-1])

    install(site, [f"package{number}==1.0" for number in range(12)])
    assert report("0.5")["status"] == "healthy"

    install(site, [f"package{number}==2.0" for number in range(12)])
    (found,) = [each for each in report("nan")["diagnoses"] if each["rule"] == "environment-changed"]

    _, _, pins = found["suggestions"][0].partition("pip install ")
    install(site, shlex.split(pins))
    assert "environment-changed" in report("0.5")["passed"]


def test_the_patch_of_a_review_applies_and_ends_the_finding(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = scripts.laid_out(tmp_path, scripts.RANKING)
    # The reviewer says the same both times, so only the mended line can make the finding go.
    review = ["review", f"--reviewer=cat {REPLIES / 'found.txt'}", "--fail-on", "warning"]
    before = cli(*review, "--try-fixes", "--", *command)
    assert before.exit_code == 1

    subprocess.run(["git", "apply", "-"], input=first_patch(before.stdout), text=True, check=True)
    assert "np.log2(ranks + 2)" in (tmp_path / "train.py").read_text()
    assert cli(*review, "--", *command).exit_code == 0


def first_patch(output):
    return "--- " + output.split("--- ")[1]
