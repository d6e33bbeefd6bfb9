import math
import pickle
from importlib import import_module

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from mlflow_doctor import TrainingStopped
from mlflow_doctor.integrations import LightningCallback
from tests.support import flagged, stored_json

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    return import_module(request.param)


def fit(pl, folder, fault=None, logs=True, **options):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))

        def loss(self, batch):
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def training_step(self, batch):
            if fault == "crash" and self.global_step == 30:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            factor = {"nan": math.nan, "zero": 0.0}.get(fault, 1) if self.global_step >= 30 else 1
            loss = self.loss(batch) * factor
            if logs:
                self.log("train_loss", loss, on_step=True, on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.loss(batch))

        def test_step(self, batch):
            self.log("test_loss", self.loss(batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    torch.manual_seed(0)
    torch.set_num_threads(1)
    inputs = torch.randn(640, 8)
    loader = DataLoader(TensorDataset(inputs, (inputs @ torch.randn(8, 3)).argmax(1)), 32)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = pl.Trainer(
        default_root_dir=folder, max_epochs=4, log_every_n_steps=5, accelerator="cpu", **quiet | options
    )
    model = Model()
    trainer.fit(model, loader, loader)
    return trainer, model, loader


def mlflow_logger(pl, store):
    return pl.loggers.MLFlowLogger("lightning", tracking_uri=store)


def test_the_logger_is_enough_and_a_run_that_is_ended_twice_keeps_its_evidence(pl, client, store, tmp_path, capfd):
    logger = mlflow_logger(pl, store)
    trainer, model, loader = fit(pl, tmp_path, fault="nan", logger=logger, enable_checkpointing=False)
    after_fit = stored_json(client, logger.run_id)
    trainer.test(model, loader, verbose=False)
    after_test = stored_json(client, logger.run_id)
    assert flagged(after_fit) == flagged(after_test) == {"non-finite"}
    assert after_test["metrics"].keys() - after_fit["metrics"].keys() == {"test_loss"}
    assert after_test["metrics"]["train_loss_step"]["count"] == 16
    assert "missing-zero-grad" in after_test["passed"]
    assert capfd.readouterr().err.count("CRITICAL non-finite") == 1


def test_a_crash(pl, client, store, tmp_path):
    logger = mlflow_logger(pl, store)
    with pytest.raises(torch.OutOfMemoryError):
        fit(pl, tmp_path, fault="crash", logger=logger, callbacks=[LightningCallback()])
    assert flagged(stored_json(client, logger.run_id)) == {"crashed"}


@pytest.mark.parametrize("logs", [True, False])
def test_the_callback_adds_what_is_not_logged(pl, tmp_path, capfd, logs):
    callback = pickle.loads(pickle.dumps(LightningCallback()))
    fit(pl, tmp_path, logs=logs, callbacks=[callback], enable_checkpointing=False)
    report = callback.report()
    assert (report.status, "mlflow-doctor" in capfd.readouterr().err) == ("healthy", False)
    counts = {role: len(report.run.series(role)) for role in ("loss", "eval_loss", "lr", "grad_norm")}
    assert counts == {"loss": 80, "eval_loss": 4, "lr": 80, "grad_norm": 80}
    assert len(report.run.series("step_time")) > 70


def test_beside_mlflow_the_callbacks_curves_are_evidence_and_not_metrics(pl, client, store, tmp_path, capfd):
    logger = mlflow_logger(pl, store)
    fit(pl, tmp_path, "zero", logs=False, logger=logger, callbacks=[LightningCallback()], enable_checkpointing=False)
    assert "loss-collapse" in flagged(stored_json(client, logger.run_id))
    assert set(client.get_run(logger.run_id).data.metrics) == {"val_loss", "epoch"}
    assert capfd.readouterr().err.count("CRITICAL loss-collapse") == 1


def test_a_stop_saves_a_checkpoint_whatever_min_epochs_says(pl, tmp_path):
    callback = LightningCallback(config={"stop_on": "loss-collapse"})
    trainer, *_ = fit(pl, tmp_path, "zero", callbacks=[callback], min_epochs=4, enable_checkpointing=False)
    assert 30 < trainer.global_step < 40
    (saved,) = tmp_path.glob("*.ckpt")
    assert torch.load(saved, weights_only=False)["global_step"] == trainer.global_step
    assert callback.report().stopped["last_good_step"] == 29


def test_a_stop_on_nan_leaves_the_last_good_checkpoint(pl, tmp_path):
    trainer, *_ = fit(pl, tmp_path, "nan", callbacks=[LightningCallback(config={"stop_on": "critical"})])
    (kept,) = tmp_path.rglob("*.ckpt")
    assert (trainer.global_step, kept.name) == (31, "epoch=0-step=20.ckpt")


def test_a_stop_gets_through_autologging(client, tmp_path, monkeypatch):
    import lightning.pytorch
    import mlflow

    monkeypatch.setenv("MLFLOW_DOCTOR_STOP_ON", "critical")
    mlflow.pytorch.autolog(log_models=False, checkpoint=False, silent=True)
    try:
        with pytest.raises(TrainingStopped):
            fit(lightning.pytorch, tmp_path, "nan", enable_checkpointing=False)
    finally:
        mlflow.pytorch.autolog(disable=True)
    report = stored_json(client, mlflow.last_active_run().info.run_id)
    assert (flagged(report), report["stopped"]["rule"]) == ({"non-finite"}, "non-finite")


def test_autologging(client, tmp_path):
    import lightning.pytorch
    import mlflow

    mlflow.pytorch.autolog(log_every_n_step=2, log_models=False, checkpoint=False, silent=True)
    try:
        fit(lightning.pytorch, tmp_path, "nan", enable_checkpointing=False)
    finally:
        mlflow.pytorch.autolog(disable=True)
    assert mlflow.last_active_run().data.tags["doctor.rules"] == "non-finite"
