"""A reader's memory grows with its input, however many fields share the lines."""

import itertools
import json
import string
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_doctor.collect.logs import read_log
from mlflow_doctor.collect.logs.console.columns import ABSENT, Columns
from tests.collect.logs.reading import points, save

LINES = 9000
TASKS = ["task" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=2)]


def loss(step):
    return round(0.3 + 2 * 0.999**step, 4)


def console(tasks):
    lines = (f"step {step} loss {loss(step)} lr 0.001 {tasks[step % len(tasks)]}_acc 0.5\n" for step in range(LINES))
    return "".join(lines)


def json_lines(tasks):
    records = ({"step": step, "loss": loss(step), f"{tasks[step % len(tasks)]}_acc": 0.5} for step in range(LINES))
    return "".join(json.dumps(record) + "\n" for record in records)


def lists(tasks):
    return json.dumps({"loss": [loss(step) for step in range(LINES)], **{task: [0.1, 0.2] for task in tasks}})


def runs(tasks):
    records = (
        {"run_id": f"run{step // 60}", "step": step, "loss": loss(step), tasks[step // 60 % len(tasks)]: 0.5}
        for step in range(LINES)
    )
    return "".join(json.dumps(record) + "\n" for record in records)


def peak_of_reading(path):
    tracemalloc.start()
    try:
        read_log(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("make", [console, json_lines, lists, runs])
def test_many_rare_fields_take_about_the_memory_of_a_few(tmp_path, make):
    few = save(tmp_path / "few.log", make(TASKS[:2]))
    many = save(tmp_path / "many.log", make(TASKS[:150]))
    read_log(few)
    assert peak_of_reading(many) < 2 * peak_of_reading(few)


def test_each_rare_field_keeps_all_its_points(tmp_path):
    found = points(read_log(save(tmp_path / "train.log", console(TASKS[:150]))))
    assert len(found["loss"]) == LINES
    for first, task in enumerate(TASKS[:150]):
        assert found[f"{task}_acc"] == [(step, 0.5) for step in range(first, LINES, 150)]


@given(st.lists(st.sampled_from([ABSENT, ABSENT, ABSENT, 1.0, 2.0, np.nan]), min_size=1), st.data())
def test_a_rare_column_selects_as_a_full_one_does(cells, data):
    values = np.array(cells)
    columns = Columns(len(values), {"score": values}).reduced(len(values), np.copy)
    rows = data.draw(st.lists(st.integers(0, len(values) - 1), unique=True))
    for selection in np.array(rows, np.int64), np.isin(np.arange(len(values)), rows), data.draw(st.slices(len(values))):
        np.testing.assert_array_equal(columns.take(selection)["score"], values[selection])
