"""Console output, and the exports of charts."""

import json
import random
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from mlflow_doctor import Config, Doctor
from mlflow_doctor.collect.logs import read_log
from mlflow_doctor.collect.logs.console import lines, scanning
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.engine.files import judge_file
from mlflow_doctor.engine.following import FileWatcher
from mlflow_doctor.engine.ruleset import RuleSet
from tests.collect.logs.layouts import LAYOUTS, PER_EPOCH, Step, bar, printed, steps
from tests.collect.logs.reading import points, read, refusal, save
from tests.support import cli

RULES = RuleSet(Config())
SETTINGS = 'Namespace(lr=0.001, epochs=8, loss_weight=0.5)\n{\n  "loss": 1.5,\n  "max_steps": 40\n}\nlr: 0.01\n' * 2
TRACEBACK = """Traceback (most recent call last):
  File "/home/me/train.py", line 31, in step
    loss.backward()
  File "/usr/lib/python3/site-packages/torch/_tensor.py", line 9, in backward
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.log"


def reports(path, text):
    return list(judge_file(save(path, text), path.name, RULES, []))


def values(log, name):
    return [value for _, value in points(log)[name]]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("before", ["", SETTINGS], ids=["bare", "after settings"])
def test_layouts(path, name, before):
    _, loss, by_step, val = LAYOUTS[name]
    by_epoch = steps()[PER_EPOCH - 1 :: PER_EPOCH]
    # With no counter, a setting named `loss` looks like any other line.
    [report] = reports(path, (before.replace('"loss"', '"a"') if name == "only_the_loss" else before) + printed(name))
    log = read_log(path)
    assert values(log, loss) == [each.loss for each in (steps() if by_step else by_epoch)]
    assert loss in report.run.series("loss").name.split(" + ")
    if val:
        assert report.run.series("eval_loss").name == val
        assert values(log, val) == pytest.approx([each.val for each in by_epoch])
    assert report.status == "healthy"


@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - {"only_the_loss"}))
def test_each_training_in_a_file_gets_its_own_verdict(path, name):
    diverged = [each._replace(loss=float("nan")) if each.number > 25 else each for each in steps()]
    found = reports(path, f"{printed(name, diverged)}\n{SETTINGS}{printed(name)}")
    assert [(each.source, each.status) for each in found] == [("train.log", "critical"), ("train.log#2", "healthy")]


PREFIXES = {
    "kubernetes": "2025-03-09T23:50:01.123456789Z ",
    "compose": "trainer-1  | ",
    "ray": "(RayTrainWorker pid=4121, ip=10.0.3.7) ",
    "syslog": "Mar  9 23:50:01 gpu01 python[4121]: ",
    "kaggle": "31.2s\t17\t",
    "mpi": "[1,0]<stdout>:",
    "torchrun": "[rank0]:",
    "date": "[Sun Mar 09 11:50:01 PM 2025] ",
    "logging": "INFO:__main__:",
    "loguru": "2025-03-09 23:50:01.123 | INFO     | __main__:train:88 - ",
}


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("name", ["xgboost", "ultralytics", "keras_2"])
def test_a_prefix_on_every_line_changes_nothing(path, name, prefix):
    text = printed(name) + f"{TRACEBACK}KeyError: 1\n"
    log = read(path, "".join(PREFIXES[prefix] + line for line in text.splitlines(keepends=True)))
    assert points(log) == points(read(path, text))
    assert log.evidence[0].exception == "KeyError"


def test_a_split_that_is_named_on_a_line_of_its_own(path):
    epoch = "Epoch {0}/5\nTraining...\nloss: 0.{1}1\n--- Validation ---\nloss: 1.{1}2\n"
    found = points(read(path, "".join(epoch.format(number, 9 - number) for number in range(1, 6))))
    assert [value for _, value in found["loss"]] == [0.81, 0.71, 0.61, 0.51, 0.41]
    assert [value for _, value in found["val/loss"]] == [1.82, 1.72, 1.62, 1.52, 1.42]


def test_training_that_goes_on_after_the_title_of_an_evaluation_stays_training(path):
    lines = "Training\nstep {0}1 loss 0.{1}5\nEvaluating\nstep {0}2 loss 0.{1}1\n"
    found = points(read(path, "".join(lines.format(number, 9 - number) for number in range(1, 6))))
    assert len(found["loss"]) == 10


def test_a_loss_that_is_added_up_over_each_epoch_is_read_at_its_end(path):
    text = "".join(f"Epoch {e} [{b}/5] loss {b / (e + 1):.2f}\n" for e in range(1, 5) for b in range(1, 6))
    assert points(read(path, text))["loss"] == [(1, 2.5), (2, 1.67), (3, 1.25), (4, 1.0)]


def test_values_that_are_only_shown_again_are_no_points(path):
    text = "".join(f"step {s.number} loss {s.loss} val_loss {1 / s.epoch:.2f}\n" for s in steps(20))
    assert points(read(path, text))["val_loss"] == [(1, 1.0), (6, 0.5), (11, 0.33), (16, 0.25)]
    draw = "\rEpoch {}: {}".format
    text = "".join(
        draw(s.epoch, bar(s.batch, 5, f", loss={s.loss}")) + s.ends(draw(s.epoch + 1, bar(0, 5, f", loss={s.loss}")))
        for s in steps()
    )
    assert values(read(path, text), "loss") == [each.loss for each in steps()]


def test_of_two_evaluations_in_a_row_the_first_counts(path):
    averaged = "".join(
        f"Test (EMA): [{at:4}/48]  Time: 1.2 (1.3)  Loss:  0.9 (6.9)  Acc@1: 0.1 (0.1)\n" for at in (0, 48)
    )
    text = "".join(printed("timm", [each]) + each.ends(averaged) for each in steps())
    assert values(read(path, text), "test/Loss") == [each.val for each in steps()[4::5]]


@pytest.mark.parametrize("totals", [(500, 499, 500, 499, 500), (500, 200, 200, 500, 200)])
def test_epochs_of_different_lengths_are_no_evaluations(path, totals):
    text = "".join(f"Epoch {e} [{b}/{total}] loss 0.{9 - e}{9 - b}\n" for e, total in enumerate(totals) for b in (1, 2))
    assert len(values(read(path, text), "loss")) == 10


def test_a_rank_that_prints_a_constant_for_the_loss_is_passed_over(path):
    text = "".join(f"[rank0]:step: {s.number} loss: -1.0\n[rank7]:step: {s.number} loss: {s.loss}\n" for s in steps())
    assert values(read(path, text), "loss") == [each.loss for each in steps()]


def test_a_bar_that_counts_in_thousands_is_one_training(path):
    shown = [f"{n * 200}" if n < 5 else f"{n / 5:.2f}k" for n in range(41)]
    text = "".join(f"\r 10%|█ | {shown[s.number]}/8.00k [00:01<00:02, 9.1img/s, loss={s.loss}]" for s in steps())
    assert values(read(path, text), "loss") == [each.loss for each in steps()]


def test_an_everyday_word_counts_if_it_improves(path):
    assert len(values(read(path, "".join(f"iteration {s.number}: cost {s.loss}\n" for s in steps())), "cost")) == 40


def test_trainings_in_different_layouts(path):
    found = read(path, printed("keras_2") + printed("epoch_and_step") + printed("keras_2"))
    assert [len(run.series[0]) for run in found.runs] == [8, 40, 8]


@pytest.mark.parametrize(
    ("name", "metric", "expected"),
    [
        ("trainer", "eval_loss", [10, 20]),
        ("nanogpt", "val loss", [50, 100]),
        ("fairseq", "loss", [100, 200]),
        ("detectron2", "total_loss", [19, 39]),
        ("keras_3", "val_loss", [1, 2]),
        ("epoch_and_step", "Loss", [100, 200, 300, 400, 500, 600]),
        ("lightning", "val_loss", [6, 11]),
        ("mmengine", "val/accuracy/top1", [250, 500]),
        ("ultralytics", "val/mAP50", [1, 2]),
        ("a_line_for_each_split", "val/Acc", [1, 2]),
    ],
)
def test_steps(path, name, metric, expected):
    assert [step for step, _ in points(read(path, printed(name)))[metric]][: len(expected)] == expected


@pytest.mark.parametrize("name", ["nanogpt", "epoch_and_step", "trainer"])
def test_a_resumed_run_is_one_training(path, name):
    lost = [each._replace(loss=9.5) for each in steps()[20:28]]
    log = read(path, printed(name, steps()[:20] + lost + steps()[20:]))
    assert values(log, LAYOUTS[name][1]) == [each.loss for each in steps()]


def test_rows_that_are_printed_again_or_belong_to_an_evaluation_are_no_points(path):
    assert (
        len(
            points(read(path, printed("xgboost") + "Best iteration:\n" + printed("xgboost", steps()[30:31])))[
                "train-logloss"
            ]
        )
        == 40
    )
    assert (
        values(read(path, printed("keras_2") + "\r2/2 [====] - 1s 5ms/step - loss: 7.5\n"), "loss")[-1]
        == steps()[-1].loss
    )


def test_fits_with_different_metrics_and_a_closing_test(path):
    assert len(read(path, printed("xgboost") + printed("lightgbm")).runs) == 2
    assert not read(path, printed("nanogpt") + "".join(f"batch {n} loss 0.{n}1\n" for n in range(9))).runs


def test_the_evaluation_after_a_quiet_keras_fit_is_no_epoch(path):
    epochs = "".join(f"Epoch {n}/4\n45/45 - 1s - loss: 0.{9 - n}\n" for n in range(1, 5))
    assert values(read(path, f"{epochs}57/57 - 0s - loss: 3.5\n"), "loss") == [0.8, 0.7, 0.6, 0.5]


def test_a_box_of_names_and_values(path):
    box = "-----\n| rollout/ |  |\n|    ep_rew_mean | {}.5 |\n|    iterations | {} |\n|    fps | 9 |\n-----\n"
    found = points(read(path, "".join(box.format(20 + n, n) for n in range(1, 9))))
    assert found["ep_rew_mean"] == [(n, 20.5 + n) for n in range(1, 9)]


def test_lines_that_never_repeat_are_parsed_within_a_budget(path, monkeypatch):
    monkeypatch.setattr(scanning, "_FIRST_BUDGET", 20_000)
    chance = random.Random(0)
    junk = "".join(f"loss of {''.join(chance.choices('abcdefgh', k=12))} 1\n" for _ in range(5000))
    log = read(path, junk + printed("nanogpt"))
    assert len(values(log, "loss")) == 40 and "were passed over" in log.notes[-1]


def test_a_missing_field_is_no_point(path):
    text = printed("megatron") + "".join(
        f" iteration {step}/ 50 | consumed samples: 9 | learning rate: 6.8E-06 | loss scale: 1.0 |\n"
        for step in (41, 42)
    )
    found = points(read(path, text))
    assert (len(found["lm loss"]), len(found["learning rate"])) == (40, 42)


@pytest.mark.parametrize(
    "text", ["-1.5", "+2", ".5", "-.25", "1E+3", "3.", "12,345.5", "-inf", "NaN", "9" * 40 + ".25"]
)
def test_numbers(path, text):
    found = values(read(path, printed("detectron2") + f"iter: 999  total_loss: {text}  loss_cls: 0.2\n"), "total_loss")
    np.testing.assert_equal(found[-1], float(text.replace(",", "")))


@pytest.mark.parametrize(
    "change",
    [lambda text: text.replace("\n", "\r\n"), "\ufeff".__add__, str.rstrip, lambda text: text.replace(" ", "\xa0")],
)
def test_line_ends_and_spaces(path, change):
    assert points(read(path, change(printed("epoch_and_step")))) == points(read(path, printed("epoch_and_step")))


@pytest.mark.parametrize("cut", ["0", "0.", "1.5e-"])
def test_a_last_line_that_is_still_being_written(path, cut):
    log = read(path, printed("epoch_and_step") + f"Epoch [9/9], Step [100/500], Loss: {cut}")
    assert len(values(log, "Loss")) == 40 and "cut off" in log.notes[-1]


def test_the_notes_give_lines_and_names_but_no_text(path):
    notes = read(path, "token hf_abcdefghijklmnop\n" + printed("nanogpt")).notes
    assert notes == [
        "Read loss, time and mfu from lines 2 to 57. Steps come from 'iter'.",
        "Read train loss and val loss from lines 6 to 55.",
    ]


@pytest.mark.parametrize(
    ("end", "problem"),
    [
        (f"{TRACEBACK}torch.OutOfMemoryError: CUDA out of memory.\n", "The GPU ran out of memory (OutOfMemoryError)"),
        (
            "".join(f"[rank1]: {line}\n" for line in f"{TRACEBACK}KeyError: 'x'".split("\n"))
            + f"{TRACEBACK}torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n",
            "The run crashed (KeyError)",
        ),
        (
            f"{TRACEBACK}KeyError: 1\n\nDuring handling of the above exception, another exception occurred:\n\n"
            f"{TRACEBACK}OSError: No space left on device",
            "The disk is full (OSError)",
        ),
        (
            "slurmstepd: error: *** JOB 12 ON n1 CANCELLED AT 2024-05-01T10:00:00 DUE TO TIME LIMIT ***\n",
            "(time limit)",
        ),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=12.batch.\n", "The machine ran out of memory"),
        ("run.sh: line 3:  4021 Killed    python train.py\n", "The process was killed"),
        ("Loss is nan, stopping training\n", "(non-finite loss)"),
        (f"{TRACEBACK}KeyboardInterrupt\n", None),
        (f"{TRACEBACK}OSError: a bad image\nSkipping this batch.\n", None),
        (f"{TRACEBACK}KeyError: 1\nTraining finished in 3 s\n", "(KeyError)"),
        (f"The upload failed, continuing without it\n{TRACEBACK}OSError: refused\n", None),
        (f"Overflow, skipping step\n{TRACEBACK.replace('in step', 'in <module>')}KeyError: 1\n", "(KeyError)"),
        (f"Error executing job with overrides: ['retry=3']\n{TRACEBACK}KeyError: 1\n", "(KeyError)"),
        (f"Exception ignored in: <function f>\n{TRACEBACK}AttributeError: x\n", None),
        (f"{TRACEBACK}OSError: a bad image\n{printed('torchtitan', [Step(41, 0.33)])}", None),
    ],
)
def test_endings(path, end, problem):
    [report] = reports(path, printed("torchtitan") + end)
    assert report.flagged_rules == ["crashed"] * bool(problem)
    assert problem is None or problem in report.summary


def test_a_log_that_ends_in_ctrl_c_is_not_called_healthy(path):
    [report] = reports(path, printed("torchtitan") + f"{TRACEBACK}KeyboardInterrupt\n")
    assert (report.label, report.health_score) == ("unknown", None) and report.summary.startswith("Interrupted.")


def test_a_crash_names_the_users_line_and_hides_secrets(path):
    [report] = reports(path, printed("lightning") + f"{TRACEBACK}OSError: password=hunter2hunter2\n")
    assert "/home/me/train.py:31 in step" in json.dumps(report.to_dict())
    assert "hunter2" not in json.dumps(report.to_dict())


NO_TRAINING = {
    "prose": "The loss of 3 ships in 1805 was a blow.\nA step 2 metres high.\n" * 9,
    "code": "".join(f"def f{n}():\n    loss = 0.0\n    step = {n}\n    return {n}\n" for n in range(9)),
    "server": "".join(f"2024-05-01 10:00:{n:02} sshd[{90 + n}]: error: {400 + n} cost {n}.5\n" for n in range(30)),
    "ping": "".join(f"icmp_seq={n} ttl=64 time=0.{n}1 ms, packet loss: {n}.5%\n" for n in range(30)),
    "tests": "".join(f"fit(tol=0.{n}1)\nassert quantile == {n % 3}\nreturn {n % 2}.5\n" for n in range(9)).replace(
        "tol", "x"
    ),
    "checkpoints": "".join(f"epoch={n}-val_loss=0.{n}2.ckpt\n" for n in range(9)),
    "settings": SETTINGS * 8,
    "a network": "".join(f"iteration {n}: rtt=3{n}.1ms loss={n % 7}.5%\n" for n in range(30)),
    "test names": "".join(f"tests/test_a.py::test_loss[0.{n}-{n}] PASSED [{n}%]\n" for n in range(30)),
    "a bill": "".join(f"agent step {n}: cost={n * 0.013:.3f}\n" for n in range(30)),
    "a sweep": "".join(f"trial {n}: val_loss=0.{n * 7 % 10}1\n" for n in range(30)),
    "one evaluation": "".join(f"Test: [{n}/30]  Loss: 0.{n * 7 % 10}1\n" for n in range(30)),
    "downloads": "".join(f"\rmodel.bin: {n}%|██ | {n}/100 [00:01<00:02, 3.1MB/s]" for n in range(99)),
    "only a crash": f"{TRACEBACK}ImportError: no torch\n",
}


@pytest.mark.parametrize("name", NO_TRAINING)
def test_a_text_with_no_training_gets_one_message(path, name):
    done = cli("analyze", str(save(path, NO_TRAINING[name])))
    assert (done.exit_code, done.stdout) == (2, "")
    assert re.search("holds no training|No loss found", done.stderr) and done.stderr.count("\n") == 1


def test_role_corrects_a_reading(path):
    save(path, printed("epoch_and_step").replace("Loss", "J"))
    assert "--role loss=" in cli("analyze", str(path)).stderr
    assert "HEALTHY" in cli("analyze", str(path), "--role", "loss=J").stdout


def test_a_pipe():
    command = [sys.executable, "-m", "mlflow_doctor", "analyze", "-"]
    done = subprocess.run(command, input=printed("keras_3").encode(), capture_output=True)
    assert done.stdout.startswith(b"standard input: HEALTHY")
    assert b": standard input holds no training" in subprocess.run(command, input=b"hello", capture_output=True).stderr


def test_watch_follows_a_growing_file(path):
    watcher, text, news = FileWatcher([str(path)], RULES), "", []
    broken = [Step(number, float("nan")) for number in range(41, 50)]
    for more in (
        "loading\n",
        printed("nanogpt"),
        printed("nanogpt", broken),
        printed("nanogpt"),
        f"{TRACEBACK}KeyError: 1\n",
    ):
        save(path, text := text + more)
        news.append([found.rule for update in watcher.poll() for found in update.news if found.severity != "info"])
    assert news == [[], [], ["non-finite"], [], ["crashed"]]


def test_a_long_log_is_thinned_and_keeps_its_nan_and_its_end(path, monkeypatch):
    monkeypatch.setattr(scanning, "MOST_CELLS", 8000)
    monkeypatch.setattr(scanning, "_CHUNK", 1 << 14)
    peaks = []
    for count in (40_000, 160_000):
        save(path, "".join(f"step {n} loss {'nan' if n == 30_001 else 1 / n:.8}\n" for n in range(1, count + 1)))
        tracemalloc.start()
        log = read_log(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        [loss] = log.series
        assert (loss.steps[-1], loss.steps[np.isnan(loss.values)].tolist()) == (count, [30_001])
        assert len(loss) <= 2000 and "was kept" in log.notes[-1]
    assert peaks[1] < 1.2 * peaks[0]


def test_a_shape_is_parsed_once(path, monkeypatch):
    parsed = []
    monkeypatch.setattr(scanning, "parse", lambda line: parsed.append(line) or lines.parse(line))
    assert len(values(read(path, printed("fairseq", steps(5000))), "loss")) == 5000
    assert len(parsed) < 20


def mutated(chance):
    text = bytearray(printed(chance.choice(list(LAYOUTS)), steps(12)).encode())
    pieces = [
        b"\r",
        b"\n",
        b"\x1b[",
        b"\xff",
        b"nan",
        b"-inf",
        b"1e999",
        b"9" * 400,
        b",",
        b"/",
        b"|",
        b"[",
        b"-",
        b".",
    ]
    for _ in range(chance.randrange(1, 30)):
        at = chance.randrange(len(text) + 1)
        other = printed(chance.choice(list(LAYOUTS)), steps(chance.randrange(1, 6))).encode()
        text[at : at + chance.choice((0, 1, 5, 60))] = chance.choice([*pieces, b"", other, text[at // 2 : at][:900]])
    return bytes(text)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(3))
def test_damaged_output_gives_series_in_order_or_a_message(path, seed):
    chance, read_count = random.Random(seed), 0
    for _ in range(50):
        try:
            log = read(path, mutated(chance))
        except InputError:
            continue
        read_count += 1
        assert all((np.diff(each.steps) >= 0).all() for run in log.each_run() for each in run.series)
    assert read_count > 25


def test_mlflows_export_is_split_by_run_id(tmp_path):
    ids = {"val-1": "1" * 32, "val-2": "2" * 32}
    rows = [
        f"{run},{ids[run]},{key},{each.number},{1_700_000_000_000 + each.number},{value}\n"
        for each in steps()
        for run, loss in (("val-1", each.loss if each.number < 25 else "NaN"), ("val-2", each.loss))
        for key, value in (("loss", loss), ("lr", 0.1))
    ]
    found = reports(tmp_path / "loss.csv", "Run,Run ID,metric,step,timestamp,value\n" + "".join(rows))
    assert [(each.name, each.status) for each in found] == [("val-1", "critical"), ("val-2", "healthy")]
    assert found[1].metrics["loss"].count == found[1].metrics["lr"].count == 40
    with pytest.raises(InputError, match="holds 2 runs: val-1 and val-2"):
        Doctor().load(tmp_path / "loss.csv")
    assert "no curve" in refusal(tmp_path / "runs.csv", "Run ID,loss\na,0.5\nb,0.6\nc,0.1\n")


@pytest.mark.parametrize("runs", [["test - lr 3"], ["test - lr 3", "best-val"]])
def test_the_export_of_wandb_is_split_by_name(tmp_path, runs):
    header = ",".join(f"{run} - train/loss{end}" for run in runs for end in ("", "__MIN", "__MAX"))
    rows = [
        f"{each.number}{f',{each.loss}' * 3}{(',' if each.number % 2 else ',7') * 3 * (len(runs) - 1)}\n"
        for each in steps()
    ]
    found = read(tmp_path / "chart.csv", f"Step,{header}\n" + "".join(rows)).each_run()
    assert [(run.name, list(points(run))) for run in found] == [(run, ["train/loss"]) for run in runs]
    assert [len(run.series[0]) for run in found] == [40, 20][: len(runs)]


def test_a_dash_alone_makes_no_export(tmp_path):
    assert len(read(tmp_path / "a.csv", "step,train - loss,val - loss\n1,2,3\n2,1,2\n").series) == 2


FAIL = "def fail(*_):\n    raise KeyError(1)\n"
LOG = "def main():\n    try:\n        fail()\n    except KeyError:\n        "


@pytest.mark.parametrize(
    ("script", "has_crashed"),
    [
        ("logging.warning('few workers'); fail()", True),
        ("print('will retry failed uploads', file=sys.stderr); fail()", True),
        (f"{LOG}logging.warning('failed', exc_info=True); raise\nmain()", True),
        (f"{LOG}logging.exception('failed'); sys.exit(1)\nmain()", True),
        (f"{LOG}logging.warning('no upload', exc_info=True)\nmain()", False),
        ("import atexit; atexit.register(fail)", False),
        ("import threading; threading.Thread(target=fail).start()", False),
        ("import os, multiprocessing.util as util; util.Finalize(None, os.rmdir, ['absent'], exitpriority=0)", False),
    ],
)
def test_what_python_itself_prints_as_a_script_ends(path, script, has_crashed):
    program = path.with_name("train.py")
    program.write_text(f"import logging, sys\n{FAIL}{script}\n")
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, cwd=path.parent)
    assert "Traceback" in done.stderr and bool(done.returncode) == has_crashed
    [report] = reports(path, printed("torchtitan") + done.stderr)
    assert report.flagged_rules == ["crashed"] * has_crashed
