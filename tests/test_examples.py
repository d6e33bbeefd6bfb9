import re
import runpy
import sys

import pytest

from tests.support import ROOT, cli, cli_json, flagged, stored_json


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_plain_loop(monkeypatch, capsys):
    run_example("plain_loop.py", monkeypatch)
    printed = capsys.readouterr()
    assert "missing-zero-grad" in printed.err
    assert "plain_loop.py" in printed.out


@pytest.mark.trial
def test_the_fine_tune_is_healthy_at_a_sane_rate_and_diagnosed_at_a_ruinous_one(client, monkeypatch, capfd):
    assert not re.search(
        r"import mlflow_doctor|from mlflow_doctor", (ROOT / "examples/trainer_finetune.py").read_text()
    )
    printed = {}
    for rate in (5e-5, 0.05):
        run_example("trainer_finetune.py", monkeypatch, "--lr", rate, "--steps", 8, "--tokens", 16)
        printed[rate] = capfd.readouterr().err
    assert "mlflow-doctor" not in printed[5e-5]
    assert "lr-too-high" in printed[0.05]
    scanned = {report["name"]: report for report in cli_json("scan", "-e", "distilgpt2", "--dry-run")["runs"]}
    assert (scanned["lr-5e-05"]["status"], scanned["lr-0.05"]["status"]) == ("healthy", "critical")
    for report in scanned.values():
        assert flagged(report) == flagged(stored_json(client, report["source"]))


def test_the_demo_finds_each_planted_fault(store, tmp_path, monkeypatch):
    monkeypatch.setattr("mlflow_doctor.core.switch._override", None)
    printed = cli("demo", "--folder", tmp_path).stdout
    listed = re.findall(r"^(?:CRITICAL|WARNING|HEALTHY).* runs?\n(?:  .*\n)+", printed, re.MULTILINE)
    rows = {line.split()[0]: each.lower() for each in reversed(listed) for line in each.splitlines()[1:]}
    expected = {
        **dict.fromkeys(("baseline", "gentler-rate", "torch-baseline", "churn-baseline"), "healthy"),
        "churn-oversampled": "split-leakage",
        "bad-resume": "lr-anomaly",
        "corrupt-row": "non-finite",
        "timid-rate": "lr-too-low",
        "tiny-dataset": "overfitting",
        "torch-new-head": "parameters-not-in-optimizer",
        "torch-softmax": "double-softmax",
    }
    assert {name: word in rows[name] for name, word in expected.items()} == dict.fromkeys(rows, True)
    assert re.search(r"CRITICAL future-leak .*\n(.*\n)?.* first in block.self_attn", printed)
    assert f"ui --backend-store-uri {store}" in printed
