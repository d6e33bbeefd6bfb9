"""Files written by the real libraries."""

import math
import sys

import pytest

from mlflow_doctor.collect.logs import find_logs, read_log
from mlflow_doctor.core.roles import recognise
from tests.collect.logs.reading import points, read, refusal
from tests.support import run_script

LOSS = [(step, 1 / 2**step) for step in range(10)]


def writer(folder):
    return pytest.importorskip("torch.utils.tensorboard").SummaryWriter(str(folder))


@pytest.fixture
def events(tmp_path):
    with writer(tmp_path / "run") as log:
        log.add_text("args", '{"max_steps": 50, "fp16": true}')
        log.add_text("notes", "x" * 2_000_000)
        for step, value in LOSS:
            log.add_scalar("train/loss", value, step, walltime=1.7e9 + step)
    return next((tmp_path / "run").iterdir())


def test_event_file(events):
    log = read_log(events)
    assert (points(log), log.params, log.notes) == ({"train/loss": LOSS}, {"max_steps": "50", "fp16": "True"}, [])
    assert log.series[0].times[3] == 1.7e9 + 3


def test_a_renamed_event_file_that_was_cut_off(events, tmp_path):
    log = read(tmp_path / "download.bin", events.read_bytes()[:-10])
    assert points(log) == {"train/loss": LOSS[:-1]}
    assert "cut off" in log.notes[0]


def test_train_and_validation_folders_of_tensor_scalars_are_one_run(tmp_path):
    for split, value in (("train", 2.0), ("validation", 3.0)):
        with writer(tmp_path / "fit" / split) as log:
            log.add_scalar("epoch_loss", value, 1, new_style=True)
    assert find_logs(tmp_path) == [tmp_path]
    assert points(read_log(tmp_path)) == {"train/epoch_loss": [(1, 2)], "validation/epoch_loss": [(1, 3)]}


def test_the_folders_of_add_scalars_are_one_run(tmp_path):
    with writer(tmp_path) as log:
        log.add_scalars("loss", {"train": 2.0, "val": 3.0}, 1)
    assert points(read_log(tmp_path)) == {"loss/train": [(1, 2)], "loss/val": [(1, 3)]}


def test_a_missing_extra_gives_the_install_command(events, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    monkeypatch.setitem(sys.modules, "wandb.proto.wandb_internal_pb2", None)
    assert "pip install 'mlflow-doctor[tensorboard]'" in refusal(events)
    assert "pip install 'mlflow-doctor[wandb]'" in refusal(tmp_path / "run.wandb", b":W&B\xe1\xbe\x00")


@pytest.fixture(scope="module")
def wandb_folder(tmp_path_factory):
    pytest.importorskip("wandb")
    folder = tmp_path_factory.mktemp("wandb")
    script = """
        import wandb
        with wandb.init(config={"lr": 0.01, "optim": {"warmup": 5}}) as run:
            for step in range(10):
                run.log({"loss": 1 / 2**step, "global_step": step, "note": "x" * 20_000, "val": {"loss": 3.0}})
            run.log({"grad_norm": float("nan"), "weights": wandb.Histogram([1, 2, 3])})
    """
    places = {f"WANDB_{name}": str(folder) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    run_script(script, folder, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", **places)
    return folder / "wandb"


def test_wandb_run_whose_records_span_blocks(wandb_folder):
    log = read_log(wandb_folder)
    found = points(log)
    assert (found["loss"], len(found["val/loss"]), set(found)) == (LOSS, 10, {"loss", "val/loss", "grad_norm"})
    assert math.isnan(found["grad_norm"][0][1])
    assert log.params == {"lr": "0.01", "optim.warmup": "5"}
    assert log.series[0].times[0] > 1.7e9
    assert not any("cut off" in note for note in log.notes)


@pytest.mark.parametrize("length", [32768 * 3, 100_000])
def test_wandb_file_that_was_cut_off(wandb_folder, tmp_path, length):
    whole = next(wandb_folder.glob("offline-run-*/*.wandb")).read_bytes()
    log = read(tmp_path / "run.wandb", whole[:length])
    found = points(log)["loss"]
    assert 0 < len(found) < 10
    assert found == LOSS[: len(found)]
    assert "cut off" in log.notes[0]


def test_add_scalars_and_add_hparams_belong_to_the_run_whatever_their_names(tmp_path):
    with writer(tmp_path) as log:
        for step in range(2):
            log.add_scalars("Training vs. Validation Loss", {"Training": 2.0, "Validation": 3.0}, step)
            log.add_scalars("stats/speed", {"data loading": 1.0}, step)
        log.add_hparams({"lr": 0.5, "optimizer": "adam"}, {"loss": 12.0})
    assert find_logs(tmp_path) == [tmp_path]
    log = read_log(tmp_path)
    assert {name: recognise(name, {}).role for name in points(log)} == {
        "Training vs. Validation Loss/Training": "loss",
        "Training vs. Validation Loss/Validation": "eval_loss",
        "stats/speed/data loading": None,
    }
    assert log.params == {"lr": "0.5", "optimizer": "adam"}


def test_another_run_inside_a_runs_folder_stays_another_run(tmp_path):
    for folder in (tmp_path, tmp_path / "second_try"):
        with writer(folder) as log:
            log.add_hparams({"lr": 0.5}, {}, run_name=".")
            for step, value in LOSS:
                log.add_scalar("loss", value, step)
    assert find_logs(tmp_path) == [tmp_path, tmp_path / "second_try"]
