import math

import mlflow
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from mlflow_doctor import TrainingStopped
from mlflow_doctor.integrations import HuggingFaceCallback
from tests.support import cli_json, flagged, stored_json


class Sabotage(TrainerCallback):
    """At step 20, puts a NaN in the weights or stops the learning rate for good."""

    def __init__(self, how):
        self.how = how

    def on_step_end(self, args, state, control, model=None, lr_scheduler=None, **kwargs):
        if state.global_step == 20 and self.how == "nan":
            model.lm_head.weight.data[0, 0] = math.nan
        if state.global_step == 20 and self.how == "rate":
            lr_scheduler.base_lrs = [0.0] * len(lr_scheduler.base_lrs)


def trainer(folder, *callbacks, fault=None, report_to="none", **arguments):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    rows = [(torch.arange(12) * (1 + row % 3) + row) % 32 for row in torch.randint(999, (256,)).tolist()]
    examples = [{"input_ids": row, "labels": row} for row in rows]
    arguments = {"save_strategy": "no", "logging_steps": 2, **arguments}
    settings = TrainingArguments(
        folder, report_to=report_to, max_steps=60, learning_rate=1e-2, disable_tqdm=True, use_cpu=True, **arguments
    )
    callbacks = [Sabotage(fault), *callbacks]
    return Trainer(
        GPT2LMHeadModel(config), settings, train_dataset=examples, eval_dataset=examples, callbacks=callbacks
    )


def only_report(client):
    (run,) = client.search_runs(["0"])
    return stored_json(client, run.info.run_id)


def test_report_to_mlflow_is_enough(client, tmp_path, capfd):
    healthy = trainer(tmp_path, report_to="mlflow")
    healthy.train()
    report = only_report(client)
    assert (report["status"], report["metrics"]["loss"]["count"]) == ("healthy", 30)
    healthy.evaluate()
    assert "mlflow-doctor" not in capfd.readouterr().err


def test_the_hidden_nan_is_found_and_said_once_beside_the_callback(client, tmp_path, capfd):
    heard = []
    callback = HuggingFaceCallback(on_diagnosis=[heard.append])
    trainer(tmp_path, callback, fault="nan", report_to="mlflow").train()
    report = only_report(client)
    assert report["metrics"]["loss"]["last"] == 0
    assert [found["rule"] for found in report["diagnoses"] if not found["explained_by"]][:1] == ["non-finite"]
    assert (
        capfd.readouterr().err.count("CRITICAL non-finite") == [found.rule for found in heard].count("non-finite") == 1
    )
    assert "slow-steps" in report["passed"]
    assert "step_time" not in client.search_runs(["0"])[0].data.metrics


def test_without_mlflow(tmp_path, capfd):
    callback = HuggingFaceCallback()
    trainer(tmp_path, callback).train()
    report = callback.report()
    assert (report.status, "mlflow-doctor" in capfd.readouterr().err) == ("healthy", False)
    assert {summary.role for summary in report.metrics.values()} >= {"loss", "lr", "grad_norm", "step_time"}
    assert "missing-zero-grad" in report.passed


def test_a_stop_saves_a_checkpoint(client, tmp_path):
    callback = HuggingFaceCallback(config={"stop_on": "lr-anomaly"})
    stopped = trainer(tmp_path, callback, fault="rate", report_to="mlflow")
    stopped.train()
    assert 20 < stopped.state.global_step < 40
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{stopped.state.global_step}"]
    assert only_report(client)["stopped"]["rule"] == "lr-anomaly"
    assert client.search_runs(["0"])[0].info.status == "FINISHED"


def test_a_stop_saves_no_weights_that_are_not_finite(tmp_path):
    callback = HuggingFaceCallback(config={"stop_on": "critical"})
    stopped = trainer(tmp_path, callback, fault="nan", save_strategy="epoch")
    stopped.train()
    assert (stopped.state.global_step <= 24, list(tmp_path.glob("checkpoint-*"))) == (True, [])
    assert callback.report().stopped["last_good_step"] == 20


def test_counting_tokens_does_not_hide_the_logs(tmp_path):
    callback = HuggingFaceCallback(config={"stop_on": "critical"})
    stopped = trainer(tmp_path, callback, fault="nan", include_num_input_tokens_seen=True)
    stopped.train()
    metrics = callback.report().metrics
    assert (stopped.state.global_step <= 24, metrics["loss"].count >= 10, "train_loss" in metrics) == (
        True,
        True,
        False,
    )


def test_without_the_callback_a_stop_is_an_exception(client, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DOCTOR_STOP_ON", "critical")
    with pytest.raises(TrainingStopped, match="non-finite"), mlflow.start_run():
        trainer(tmp_path, fault="nan", report_to="mlflow").train()
    assert "crashed" not in flagged(only_report(client))


@pytest.mark.parametrize("has_callback", [False, True])
def test_a_second_training_in_a_run_does_not_hide_the_first(client, tmp_path, has_callback):
    callbacks = [HuggingFaceCallback()] if has_callback else []
    with mlflow.start_run() as run:
        trainer(tmp_path, *callbacks, fault="nan", report_to="mlflow").train()
        trainer(tmp_path, *callbacks, report_to="mlflow").train()
    mlflow.flush_async_logging()
    (scanned,) = cli_json("scan", "--run", run.info.run_id, "--dry-run")["runs"]
    for report in (only_report(client), scanned):
        (cause,) = [found for found in report["diagnoses"] if not found["explained_by"]]
        assert (cause["rule"], cause["step"], cause["earlier_training"]) == ("non-finite", 22, 1)
        assert report["status"] == "warning"


def test_two_healthy_trainings_in_a_run_are_healthy(client, tmp_path):
    with mlflow.start_run():
        same = trainer(tmp_path, report_to="mlflow", eval_strategy="steps", eval_steps=20)
        same.train()
        same.train()
    report = only_report(client)
    assert (report["status"], report["last_step"]) == ("healthy", 60)
    assert "2 trainings" in report["notes"][0]


def test_each_training_outside_a_run_has_its_own_report(tmp_path):
    callback = HuggingFaceCallback()
    statuses = []
    for fault in ("nan", None):
        trainer(tmp_path, callback, fault=fault).train()
        statuses.append(callback.report().status)
    assert statuses == ["critical", "healthy"]
