import json

from mlflow_doctor.cli import preflight as command
from mlflow_doctor.rules import FAMILIES
from tests.collect.logs.reading import save
from tests.collect.machine.nvml import device
from tests.support import cli, cli_json, flagged

COPIES = "id,text,label\n" + "".join(f"{i},the words of row {i % 30},{i % 2}\n" for i in range(40))


def test_a_plain_machine_is_healthy_and_each_rule_is_accounted_for():
    [report] = cli_json("preflight")["runs"]
    rules = {rule.rule for family in ("machine", "data") for rule in FAMILIES[family]} | {
        "target-leak",
        "preprocessing-leak",
    }
    listed = {*report["passed"], *(each["rule"] for each in report["skipped"] + report["diagnoses"])}
    assert (report["status"], listed) == ("healthy", rules)


def test_the_text_says_what_was_guessed_passed_and_not_checked(tmp_path):
    done = cli("preflight", "--dataset", save(tmp_path / "a.csv", COPIES), "--fail-on", "warning")
    assert done.exit_code == 1
    for part in ("10 duplicate rows", "label 'label' (guessed)", "Passed: ", "low-disk", "no NVIDIA GPU was found"):
        assert part in done.stdout


def test_columns_and_an_evaluation_set_can_be_named(tmp_path):
    path = save(tmp_path / "a.csv", COPIES)
    options = ["--dataset", path, "--eval-dataset", path, "--input-column", "label", "--label-column", "text"]
    [report] = cli_json("preflight", *options)["runs"]
    assert "label 'text'; input 'label'" in " ".join(report["notes"])
    assert "split-leakage" in {found["rule"] for found in report["diagnoses"]}


def test_an_unreadable_dataset_exits_2_and_is_not_called_healthy(tmp_path):
    path = save(tmp_path / "a.csv", "text,label\na,1,2\nb,1\nc,1\n")
    done = cli("preflight", "--dataset", path, "--format", "json")
    printed = json.loads(done.stdout)
    assert (done.exit_code, printed["errors"][0]["source"], printed["runs"][0]["status"]) == (2, str(path), "unknown")
    assert "ragged" in done.stderr
    assert cli("preflight", "--eval-dataset", path).exit_code == 2
    assert cli("preflight", "--accelerate-config", tmp_path / "none.yaml").exit_code == 2


def test_a_broken_gpu_exits_1(gpus):
    gpus(device(TotalEccErrors=3, RemappedRows=(0, 1, 0, 1)))
    done = cli("preflight", "--no-test-cuda", "--format", "json")
    assert done.exit_code == 1
    assert "gpu-unhealthy" in flagged(json.loads(done.stdout)["runs"][0])


def test_progress_on_a_large_file_goes_to_stderr(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_LARGE", 1)
    monkeypatch.setattr(command, "_SECONDS_BETWEEN_UPDATES", {False: 0.001})
    done = cli("preflight", "--dataset", save(tmp_path / "a.csv", COPIES), "--format", "json")
    assert "Reading" in done.stderr
    assert flagged(json.loads(done.stdout)["runs"][0]) == {"duplicate-rows"}


def test_a_cell_cannot_steer_the_terminal(tmp_path):
    rows = "".join(f"words of row {i},{'a' if i else chr(27) + '[2Jb'}\n" for i in range(40))
    printed = cli("preflight", "--dataset", save(tmp_path / "a.csv", "text,label\n" + rows)).stdout
    assert "[2Jb" in printed
    assert "\x1b[2J" not in printed
