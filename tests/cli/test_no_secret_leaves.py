"""Made-up secrets are planted in each input, and looked for in each output."""

import json

import mlflow
import pytest

from mlflow_doctor import hookimpl
from mlflow_doctor.engine.registry import registry
from tests.support import cli
from tests.tracking.helpers import BROKEN, HEALTHY, log_curve

VARIABLE = "SEKRET0variable"


@pytest.fixture(autouse=True)
def planted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VENDOR_API_KEY", VARIABLE)


def all_output(folder, *arguments):
    result = cli(*arguments, "--html", "out.html", "--json-out", "out.json")
    assert result.exit_code in (0, 1), result.stderr
    return result.stdout + result.stderr + (folder / "out.html").read_text() + (folder / "out.json").read_text()


def test_a_console_logs_field_names_hold_no_secret_and_its_metrics_stay(tmp_path):
    line = "step {} api_key=SEKRETword loss {:.4f} password=987654321 {} lr 0.01 secret_acc={}\n"
    lines = [line.format(step, loss, VARIABLE, step % 9 + 10) for step, loss in enumerate(HEALTHY)]
    (tmp_path / "train.log").write_text("".join(lines))
    output = all_output(tmp_path, "analyze", "train.log")
    assert "SEKRET" not in output and "98765" not in output
    (report,) = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert report["metrics"].keys() == {"loss", "lr", "secret_acc"}


def test_nothing_that_a_run_logs_brings_a_secret_into_a_store_a_plugin_or_a_command(client, tmp_path, capfd):
    class Notifier:
        @hookimpl
        def doctor_diagnosis(self, context, diagnosis):
            sent.append(f"{context.name} {diagnosis!r}")

    sent, run_ids, notifier = [], [], Notifier()
    registry().add(notifier, "a notifier")
    try:
        for number, curve in enumerate((BROKEN, HEALTHY)):
            with pytest.raises(OSError), mlflow.start_run(run_name=f"try {number} with {VARIABLE}") as run:
                mlflow.log_params(
                    {
                        "auth_header": f"SEKRET{number}",
                        "headers": [("X-Api-Key", f"SEKRET{number}")],
                        "endpoint": f"{'x' * (180 + number)}/{VARIABLE}",
                        f"flag/{VARIABLE}": number,
                    }
                )
                mlflow.set_tag("mlflow.source.git.branch", f"{number}-{VARIABLE}")
                log_curve(client, run.info.run_id, curve, name=f"{VARIABLE}/loss")
                raise OSError(f"\x1b[36mtoken\x1b[0m=SEKRET was refused for {VARIABLE}")
            run_ids.append(run.info.run_id)
    finally:
        registry()._manager.unregister(notifier)

    tags = client.get_run(run_ids[0]).data.tags
    assert "non-finite" in tags["doctor.rules"] and sent
    files = list(tmp_path.glob("**/doctor/*"))
    assert len(files) == 6
    outputs = {
        "console": capfd.readouterr().err,
        "plugin": " ".join(sent),
        "tags": " ".join(value for key, value in tags.items() if key.startswith(("doctor.", "mlflow.note"))),
        **{str(path): path.read_text() for path in files},
        "scan": all_output(tmp_path, "scan", "--all", "--force"),
        "one run": all_output(tmp_path, "scan", "--run", run_ids[0], "--force"),
        "compare": all_output(tmp_path, "compare", *run_ids),
    }
    assert [name for name, text in outputs.items() if "SEK" in text] == []
