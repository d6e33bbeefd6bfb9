import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_doctor.core.errors import InputError
from tests.collect.logs.reading import points, read, refusal

RECORDS = [{"step": 10, "loss": 2.5}, {"step": 20, "loss": 1.5}]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
STATE = json.dumps({"log_history": [{"step": i, "loss": i / 8} for i in range(20)], "max_steps": 100}, indent=2)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.jsonl", LINES),
        ("log.txt", LINES),
        ("scalars.json", LINES),
        ("m.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("m.jsonl", LINES.replace("2.5", '"2.5"').replace("1.5", "[1.5]")),
        ("m.json", json.dumps(RECORDS)),
        ("m.json", json.dumps(RECORDS, indent=2)),
        ("m.json", "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS)),
        ("history.json", json.dumps({"step": [10, 20], "loss": [2.5, 1.5]})),
        ("trainer_state.json", json.dumps({"log_history": RECORDS})),
    ],
)
def test_each_shape_of_json_gives_the_same_points(tmp_path, name, content):
    log = read(tmp_path / name, content)
    assert (points(log), list(log.notes)) == ({"loss": [(10, 2.5), (20, 1.5)]}, [])


def test_nan_is_a_value_and_null_a_gap(tmp_path):
    log = read(tmp_path / "m.jsonl", '{"loss": NaN, "ok": true}\n{"loss": null}\n{"loss": 1' + "0" * 5000 + "}\n")
    [(first, nan), last] = points(log)["loss"]
    assert (first, math.isnan(nan), last, len(log.series)) == (1, True, (3, math.inf), 1)


def test_nested_records_are_flattened(tmp_path):
    found = points(read(tmp_path / "m.jsonl", '{"step": 1, "train": {"loss": 2}}\n{"step": 2, "val": {"loss": 3}}\n'))
    assert found == {"train/loss": [(1, 2)], "val/loss": [(2, 3)]}


def test_a_validation_row_that_counts_epochs_takes_the_training_step(tmp_path):
    rows = [{"iter": 50, "step": 50, "loss": 2}, {"step": 1, "top1": 40}, {"iter": 99, "step": 99, "loss": 1}]
    assert points(read(tmp_path / "scalars.json", "\n".join(map(json.dumps, rows))))["top1"] == [(50, 40)]


def test_a_shorter_list_is_spread_over_the_longest(tmp_path):
    found = points(read(tmp_path / "h.json", '{"loss": [4, 3, 2, 1], "val_loss": [5, 4]}'))
    assert found["val_loss"] == [(2, 5), (4, 4)]


def test_other_lines_and_a_cut_last_line_are_noted(tmp_path):
    log = read(tmp_path / "log.txt", "Starting\n" + LINES + '{"step": 30, "lo')
    assert len(log.series[0]) == 2
    assert log.notes == [
        "The last line was cut off, and was left out.",
        "Left out 1 line with no valid JSON record, from line 1.",
    ]


def test_the_state_that_the_trainer_saves(tmp_path):
    transformers = pytest.importorskip("transformers")
    history = [{"loss": 0.0, "grad_norm": math.nan, "epoch": 0.5, "step": 5}, {"eval_loss": 2.0, "step": 5}]
    transformers.TrainerState(max_steps=100, log_history=history).save_to_json(str(tmp_path / "state"))
    log = read(tmp_path / "trainer_state.json", (tmp_path / "state").read_bytes())
    assert (points(log)["loss"], points(log)["eval_loss"], log.params["max_steps"]) == ([(5, 0)], [(5, 2)], "100")
    assert math.isnan(points(log)["grad_norm"][0][1])


@given(st.integers(1, len(STATE) - 1))
def test_a_state_cut_anywhere_gives_its_whole_records_and_says_so(tmp_path_factory, length):
    path, whole = tmp_path_factory.getbasetemp() / "trainer_state.json", STATE[:length].count("}")
    if not whole:
        with pytest.raises(InputError):
            read(path, STATE[:length])
    else:
        log = read(path, STATE[:length])
        assert points(log)["loss"] == [(i, i / 8) for i in range(whole)]
        assert "was cut off" in log.notes[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"a":' * 20 + "1" + "}" * 20, "nested more than 16"),
        ('{"a":' * 100_000 + "1" + "}" * 100_000, "nested more than 16"),
        ("{'loss': 1}\n{'loss': 2}\n", "double quotes"),
        ('{"log_history": []}', "no rows of data"),
        ("".join(f'{{"k{i}": 1}}\n' for i in range(10_001)), "more than 10,000 columns"),
    ],
    ids=range(5),
)
def test_a_refusal_names_the_cause(tmp_path, content, cause):
    assert cause in refusal(tmp_path / "m.json", content)
