"""What a reader leaves out is never the reason for a healthy verdict."""

import json
import random
import struct

import numpy as np
import pandas as pd
import pytest

from mlflow_doctor.collect.logs.console import scanning
from mlflow_doctor.collect.logs.reader import read_log
from tests.collect.logs.reading import save
from tests.curves import changed, falling
from tests.support import cli_json

LOSS = falling(60, noise=0.01)
LOST = changed(LOSS, slice(40, None), np.nan)


def traceback(outermost):
    return f'Traceback (most recent call last):\n  File "train.py", line 4, in {outermost}\n    save()\nOSError: no\n'


def printed(losses, prefix=""):
    return [f"{prefix}step {step} loss {loss:.4f}\n" for step, loss in enumerate(losses, 1)]


@pytest.fixture
def judged(tmp_path):
    return lambda name, content: cli_json("analyze", str(save(tmp_path / name, content)))["runs"]


@pytest.mark.parametrize("label", ["[rank{}] ", ""])
def test_a_nan_on_any_rank_is_found(judged, label):
    ranks = [printed(losses, label.format(rank)) for rank, losses in enumerate([LOSS, LOSS, LOST, LOSS])]
    (report,) = judged("train.log", "".join(line for lines in zip(*ranks, strict=True) for line in lines))
    assert (report["diagnoses"][0]["rule"], report["diagnoses"][0]["step"]) == ("non-finite", 41)


@pytest.mark.parametrize(("factor", "status"), [(1.1, "healthy"), (30, "critical")])
def test_a_rank_that_diverges_alone_is_the_one_judged(judged, factor, status):
    other = changed(LOSS, slice(30, None), LOSS[30:] * factor)
    rows = zip(printed(LOSS, "[rank0] "), printed(other, "[rank1] "), strict=True)
    (report,) = judged("train.log", "".join(map("".join, rows)))
    assert (report["status"], "rank 1" in " ".join(report["notes"])) == (status, status == "critical")


def test_lines_that_were_passed_over_leave_the_run_unknown(judged, monkeypatch):
    monkeypatch.setattr(scanning, "_FIRST_BUDGET", 3000)
    words = ("".join(random.Random(seed).choices("bcdfg", k=8)) for seed in range(60))
    (report,) = judged("train.log", "".join(f"{line[:-1]} | shard {next(words)}\n" for line in printed(LOST)))
    assert (report["status"], report["health_score"]) == ("unknown", None) and "passed over" in report["summary"]


def test_passed_over_lines_count_whichever_metric_they_hold(judged, monkeypatch):
    monkeypatch.setattr(scanning, "_FIRST_BUDGET", 3000)
    words = ("".join(random.Random(seed).choices("bcdfg", k=8)) for seed in range(60))
    text = "".join(f"{line}val_acc 0.{90 - n} on {next(words)}\n" for n, line in enumerate(printed(LOSS)))
    assert "passed over" in " ".join(judged("train.log", text)[0]["notes"])


@pytest.mark.parametrize(("long_lines", "status"), [(1, "healthy"), (20, "unknown")])
def test_losses_in_lines_that_are_too_long(judged, long_lines, status):
    text = "".join(printed(LOSS)) + f"step 61 loss nan {'text ' * 4000}\n" * long_lines
    assert judged("train.log", text)[0]["status"] == status


@pytest.fixture
def thinning(monkeypatch):
    monkeypatch.setattr(scanning, "MOST_CELLS", 8000)
    monkeypatch.setattr(scanning, "_CHUNK", 1 << 14)


@pytest.mark.parametrize("value", [3.0, np.nan])
def test_thinning_keeps_a_line_that_stands_out(tmp_path, thinning, value):
    losses = changed(falling(20_000, noise=0.01), slice(15_001, 15_002), value)
    text = "".join(f"{line[:-1]} best inf\n" for line in printed(losses))
    log = read_log(save(tmp_path / "train.log", text))
    assert len(log.series[0]) < 2000 and 15_002 in log.series[0].steps and not log.evidence


def test_a_thinned_log_is_unknown_only_if_too_many_lines_stand_out(judged, thinning):
    losses = falling(20_000, noise=0.01)
    assert judged("train.log", "".join(printed(losses)))[0]["status"] == "healthy"
    rows = zip(printed(losses, "[rank0] "), printed(losses * 30, "[rank1] "), strict=True)
    (report,) = judged("train.log", "".join(map("".join, rows)))
    assert report["status"] != "healthy" and "stand out to keep" in str(report["skipped"])


def test_each_training_in_a_log_has_its_own_ending(judged):
    training = "".join(printed(LOSS))
    text = training + traceback("<module>") + training + "done\n" + training + "Killed\n" + training
    assert [each["status"] for each in judged("train.log", text)] == ["critical", "healthy", "critical", "healthy"]


@pytest.mark.parametrize(("outermost", "status"), [("upload", "healthy"), ("<module>", "critical")])
def test_an_exception_that_was_caught_before_the_last_evaluation_is_no_crash(judged, outermost, status):
    text = "val_loss 2.6\n" + "".join(printed(LOSS)) + traceback(outermost) + "val_loss 0.55\n"
    assert judged("train.log", text)[0]["status"] == status


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ("", "Saved the model\n", "warning"),
        ("", "", "critical"),
        ("", "Killed\n", "critical"),
        ("Error executing job with overrides: []\n", "Set the environment variable HYDRA_FULL_ERROR=1\n", "critical"),
    ],
)
def test_a_caught_exception_at_the_end_is_a_crash_only_if_the_script_did_not_go_on(judged, before, after, status):
    (report,) = judged("train.log", "".join(printed(LOSS)) + before + traceback("upload") + after)
    assert (report["status"], report["ending"] == "crash") == (status, status == "critical")


@pytest.mark.parametrize("form", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("columns", "status"),
    [
        ({"loss": LOST, "val_loss": LOST}, "unknown"),
        ({"loss": LOSS, "val_loss": LOST}, "unknown"),
        ({"loss": LOST, "val_loss": LOST, "test_acc": [np.nan] * 59 + [0.1]}, "unknown"),
        ({"loss": LOSS, "val_loss": np.where(np.arange(60) % 10, np.nan, LOSS)}, "healthy"),
        ({"loss": LOST, "test_acc_step": [np.nan] * 40 + [0.9] * 20}, "healthy"),
        ({"loss": LOSS, "aux_loss": LOST}, "healthy"),
    ],
)
def test_a_loss_that_turns_empty(judged, form, columns, status):
    frame = pd.DataFrame({"epoch": range(60), **columns})
    text = frame.to_csv(index=False) if form == "csv" else frame.to_json(orient="records", lines=True)
    assert judged(f"log.{form}", text)[0]["status"] == status


def test_rows_that_could_not_be_read_leave_the_run_unknown(judged):
    records = [{"step": step, "loss": loss} for step, loss in enumerate(LOST)]
    files = {
        "wide.csv": "step,loss\n" + "".join(f"{n},{loss}" + ",1" * (n >= 40) + "\n" for n, loss in enumerate(LOST)),
        "by_hand.jsonl": "".join(f'{{"step": {n}, "loss": {loss}}}\n' for n, loss in enumerate(LOST)),
        "damaged.json": json.dumps(records, indent=1).replace('"step": 35', "step"),
    }
    assert [judged(*each)[0]["status"] for each in files.items()] == ["unknown"] * 3


@pytest.mark.parametrize(("harm", "status"), [("cut", "healthy"), ("padded", "healthy"), ("damaged", "unknown")])
def test_an_event_file_that_is_damaged_is_not_one_that_was_cut_off(judged, harm, status):
    from tensorboard.compat.proto.event_pb2 import Event

    def record(step, loss):
        data = Event(step=step, summary={"value": [{"tag": "loss", "simple_value": loss}]}).SerializeToString()
        return struct.pack("<Q4x", len(data)) + data + bytes(4)

    records = [record(*each) for each in enumerate(LOST)]
    rest = {"cut": records[40][:15], "padded": bytes(99), "damaged": b"\xff" * 12 + b"".join(records[40:])}
    assert judged("events.out.tfevents.1", b"".join(records[:40]) + rest[harm])[0]["status"] == status
