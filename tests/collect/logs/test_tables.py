import math
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_doctor.collect.logs import limits
from tests.collect.logs.reading import points, read, refusal, save

CLEAN = "step,loss,val_loss\n1,2.5,\n2,1.25,1.5\n1003,1234.5,0.125\n"
EXPECTED = {"loss": [(1, 2.5), (2, 1.25), (1003, 1234.5)], "val_loss": [(2, 1.5), (1003, 0.125)]}
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "csv.writer on windows": CLEAN.replace("\n", "\r\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": "step;loss;val_loss\n1;2,5;\n2;1,25;1,5\n1.003;1.234,5;0,125\n",
    "thousands commas": CLEAN.replace("1003,1234.5", '"1,003","1,234.5"'),
    "quoted decimal commas": 'step,loss,val_loss\n1,"2,5",\n2,"1,25","1,5"\n1003,"1234,5","0,125"\n',
    "title": "Run 7,,\n,,\n" + CLEAN,
    "title that names a loss": "Training loss\n" + CLEAN,
    "title with a comma": "Run 7, second try\n" + CLEAN.replace(",", ";"),
    "settings above": "lr,0.001\nepochs,3\n\n" + CLEAN,
    "comments": "# exported\n" + CLEAN + "# done\n",
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "padding": CLEAN.replace(",", ",     "),
    "trailing separators": CLEAN.replace("\n", ",\n") + ",,,\n",
    "pandas index": ",step,loss,val_loss\n0,1,2.5,\n1,2,1.25,1.5\n2,1003,1234.5,0.125\n",
    "keras gaps": CLEAN.replace("2.5,", "2.5,NA"),
    "tensors": CLEAN.replace("2.5", '"tensor(2.5000, grad_fn=<MeanBackward0>)"').replace("1.25", "np.float32(1.25)"),
    "zeros after a crash": CLEAN + "\0" * 40,
    "windows code page": b"step,loss,val_loss,note\n1,2.5,,caf\xe9\n2,1.25,1.5,\n1003,1234.5,0.125,\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, way):
    log = read(tmp_path / "metrics.csv", SAVED[way])
    assert (points(log), list(log.notes)) == (EXPECTED, [])


def test_names_keep_the_users_spelling(tmp_path):
    assert points(read(tmp_path / "m.CSV", "Global Step,Train Loss\n5,2\n6,1\n")) == {"Train Loss": [(5, 2), (6, 1)]}


@given(
    rows=st.lists(st.lists(st.none() | st.floats(), min_size=2, max_size=2), min_size=1, max_size=30),
    separator=st.sampled_from(",;\t"),
)
def test_every_float_survives_and_an_empty_cell_is_a_gap(tmp_path_factory, rows, separator):
    rows = [[0.5, 0.5], *rows]
    lines = [["step", "loss", "lr"], *([step, *row] for step, row in enumerate(rows))]
    text = "".join(separator.join("" if cell is None else str(cell) for cell in line) + "\n" for line in lines)
    text = text.replace(".", ",") if separator == ";" else text
    expected = {
        name: [(step, row[index]) for step, row in enumerate(rows) if row[index] is not None]
        for index, name in enumerate(["loss", "lr"])
    }
    assert repr(points(read(tmp_path_factory.getbasetemp() / "floats.csv", text))) == repr(expected)


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("iteration,loss\n10,3\n20,2\n", [10, 20]),
        ("epoch,global_step,loss\n0,10,3\n0,20,2\n", [10, 20]),
        ("epoch,loss\n4,3\n5,2\n", [4, 5]),
        ("epoch,loss\n4/9,3\n5/9,2\n", [4, 5]),
        ("loss\n3\n2\n", [1, 2]),
        ("epoch,loss\n0.25,3\n0.5,2\n", [1, 2]),
        ("epoch,batch,loss\n1,32,3\n2,32,2\n", [1, 2]),
        ("epoch,batch,loss\n0,0,4\n0,1,3\n1,0,2\n1,1,1\n", [0, 1, 2, 3]),
        ("epoch,step,loss\n0,0,4\n1,5,3\n0,0,4\n1,5,3\n", [0, 5, 0, 5]),
        ("step,loss\n1,3\nnan,2\n1e300,1\n4,1\n5,1\n", [1, 1, 1, 4, 5]),
    ],
)
def test_steps(tmp_path, text, steps):
    assert [step for step, _ in points(read(tmp_path / "m.csv", text))["loss"]] == steps


def test_runs_appended_with_their_own_headers(tmp_path):
    log = read(tmp_path / "m.csv", "step,loss\n0,3\n1,2\nstep,lr,loss\n0,0.1,4\n")
    assert points(log) == {"loss": [(0, 3), (1, 2), (0, 4)], "lr": [(0, 0.1)]}


def test_a_phase_column_parts_validation_from_training(tmp_path):
    found = points(read(tmp_path / "m.csv", "step,phase,loss\n1,train,3\n1,val,5\n2,train,2\n2,val,4\n"))
    assert found == {"loss": [(1, 3), (2, 2)], "val/loss": [(1, 5), (2, 4)]}


def test_a_long_table_is_unfolded(tmp_path):
    log = read(tmp_path / "m.csv", "key,value,step,timestamp\nloss,3,0,1700000000000\nlr,0.1,0,1700000001500\n")
    assert points(log) == {"loss": [(0, 3)], "lr": [(0, 0.1)]}
    assert log.series[1].times.tolist() == [1700000001.5]


def test_elapsed_time_is_a_clock_and_a_step_time_is_a_metric(tmp_path):
    elapsed = read(tmp_path / "results.csv", "epoch,time,loss\n1,10,4\n2,20,3\n3,31,2\n4,41,1\n")
    assert "time" not in points(elapsed)
    assert elapsed.series[-1].times.tolist() == [10, 20, 31, 41]
    assert "time" in points(read(tmp_path / "m.csv", "epoch,time,loss\n1,10,4\n2,11,3\n3,10,2\n4,9,1\n"))


def test_dates_become_times(tmp_path):
    log = read(tmp_path / "m.csv", "timestamp,loss\n2024-01-01T00:00:00Z,2\n2024-01-01 00:00:30,1\n")
    assert log.series[0].times.tolist() == [1704067200, 1704067230]


@pytest.mark.parametrize("last_line", ["9", "9,0.5", "9,0.5,", "9,0.5,1.2", "9,0.5,1.2345e-0"])
def test_a_line_cut_off_mid_write_is_left_out_and_noted(tmp_path, last_line):
    log = read(tmp_path / "m.csv", "step,loss,lr\n" + "".join(f"{i},0.75,1.2345e-05\n" for i in range(9)) + last_line)
    assert {len(series) for series in log.series} == {9}
    assert "cut off" in log.notes[0]


def test_a_last_nan_is_not_taken_for_a_cut(tmp_path):
    log = read(tmp_path / "m.csv", "step,loss\n" + "".join(f"{i},0.123456789\n" for i in range(9)) + "9,nan")
    assert math.isnan(log.series[0].values[-1])


def test_a_cell_with_no_number_is_named(tmp_path):
    log = read(tmp_path / "m.csv", "step,loss\n1,3\n2,#DIV/0!\n3,1\n")
    assert points(log) == {"loss": [(1, 3), (3, 1)]}
    assert "'#DIV/0!' in row 2" in log.notes[0]


def test_a_file_longer_than_a_batch(tmp_path):
    log = read(tmp_path / "m.csv", "step,loss,lr\n" + "".join(f"{i},{i},{i if i % 7 else ''}\n" for i in range(1700)))
    assert points(log)["lr"] == [(i, i) for i in range(1700) if i % 7]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("step,loss\n", "no rows of data"),
        ("1,2.5\n2,1.5\n", "no header"),
        ("name,colour\nsky,blue\n", "'colour'"),
        ("step;loss\n1;2,345\n2;1,234\n", "decimals or thousands"),
        ("step,loss\n1,2,5\n2,1,5\n", "more cells than the header"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"PK\x03\x04rest", "workbook"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("x" * 300_000, "longer than"),
        (",".join(f"c{i}" for i in range(10_001)) + "\n", "the limit is 10,000"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_refusal_names_the_cause(tmp_path, content, cause):
    assert cause in refusal(tmp_path / "m.csv", content)


def test_a_missing_file_a_pipe_and_a_huge_file_are_refused(tmp_path):
    assert "does not exist" in refusal(tmp_path / "none.csv")
    os.mkfifo(tmp_path / "pipe.csv")
    assert "not a regular file" in refusal(tmp_path / "pipe.csv")
    os.truncate(save(tmp_path / "huge.csv", CLEAN), limits.LARGEST_TEXT_FILE + 1)
    assert "the limit for this format" in refusal(tmp_path / "huge.csv")


def test_settings_beside_the_log_become_params(tmp_path):
    save(tmp_path / "hparams.yaml", "lr: 0.01\nmodel: !!python/name:os.system ''\noptim:\n  warmup: 5\nseed: null\n")
    assert read(tmp_path / "metrics.csv", CLEAN).params == {"lr": "0.01", "optim.warmup": "5"}
    save(tmp_path / "hparams.yaml", "a: [")
    assert "hparams.yaml" in read(tmp_path / "metrics.csv", CLEAN).notes[0]


def test_reading_a_csv_imports_nothing_heavy(tmp_path):
    script = (
        "import sys, pathlib; from mlflow_doctor.collect.logs import read_log; read_log(pathlib.Path(sys.argv[1]));"
        "print({'mlflow', 'torch', 'pandas', 'duckdb', 'yaml', 'tensorboard', 'wandb'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, save(tmp_path / "m.csv", CLEAN)], text=True)
    assert printed == "set()\n"


def test_times_that_cannot_be_read_get_a_note(tmp_path):
    log = read(tmp_path / "a.csv", "step,timestamp,loss\n1,01/02/2024 10:00,0.5\n2,01/02/2024 10:01,0.4\n")
    assert log.notes == ["timestamp was left out, because it holds text such as '01/02/2024 10:00'."]
