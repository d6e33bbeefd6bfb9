import json

import pytest

from mlflow_doctor.collect.logs import find_logs, limits, read_log
from mlflow_doctor.core.errors import InputError
from tests.collect.logs.reading import points, refusal, save

TABLE = "step,loss\n1,2\n2,1\n"


def state(steps):
    return json.dumps({"log_history": [{"step": step, "loss": 1.0} for step in range(steps)]})


def test_the_newest_checkpoint_counts(tmp_path):
    for steps in (900, 1000):
        save(tmp_path / f"checkpoint-{steps}" / "trainer_state.json", state(steps))
    save(tmp_path / "trainer_state.json", state(500))
    save(tmp_path / "all_results.json", '{"train_loss": 1.0, "epoch": 3}')
    save(tmp_path / "runs" / "events.out.tfevents.1", "the same run again")
    log = read_log(tmp_path)
    assert (find_logs(tmp_path), len(points(log)["loss"])) == ([tmp_path], 1000)
    assert "checkpoint-1000" in log.notes[0]


def test_each_run_is_found_once_and_other_files_are_left_alone(tmp_path):
    runs = [save(tmp_path / "a" / "metrics.csv", TABLE), save(tmp_path / "b" / "deep" / "train.log", TABLE)]
    save(tmp_path / "a" / "events.out.tfevents.1", "the same run again")
    save(tmp_path / "data.csv", "item,cost\napple,3\npear,4\n")
    save(tmp_path / "config.json", '{"loss": "mse", "loss_weight": 1, "epochs": 3}')
    save(tmp_path / "notes.txt", "The loss fell, at last\n")
    save(tmp_path / ".ipynb_checkpoints" / "metrics.csv", TABLE)
    (tmp_path / "loop").symlink_to(tmp_path)
    assert find_logs(tmp_path) == runs
    assert "holds 2 runs" in refusal(tmp_path)


def test_a_folder_with_no_log_stands_for_itself_so_that_a_plugin_may_read_it(tmp_path):
    assert find_logs(tmp_path) == [tmp_path]
    assert "holds no training log" in refusal(tmp_path)


def test_the_limits_of_a_folder(tmp_path, monkeypatch):
    save(tmp_path.joinpath(*"abcdefghijklmn", "metrics.csv"), TABLE)
    with pytest.raises(InputError, match="12 folders deep"):
        find_logs(tmp_path)
    monkeypatch.setattr(limits, "MOST_FOLDER_ENTRIES", 3)
    with pytest.raises(InputError, match="more than 3 files"):
        find_logs(tmp_path)


def test_the_folder_that_lightning_writes(tmp_path):
    logger = pytest.importorskip("lightning.pytorch.loggers").CSVLogger(tmp_path)
    logger.log_hyperparams({"lr": 0.5})
    logger.log_metrics({"train_loss": 2.0}, 49)
    logger.log_metrics({"val_loss": 3.0}, 49)
    logger.save()
    log = read_log(tmp_path)
    assert (points(log), log.params) == ({"train_loss": [(49, 2)], "val_loss": [(49, 3)]}, {"lr": "0.5"})
