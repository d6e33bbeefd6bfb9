import csv
import io
import json
from collections import defaultdict
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlflow_doctor.collect.dataset import counting
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.evidence.data import Gap
from mlflow_doctor.engine.preflight import inspect_data
from tests.collect.logs.reading import save

HEADER = ["id", "text", "label"]
ROWS = [
    [1, "a fine, quiet film", "pos"],
    [2, 'the "worst" café ever', "neg"],
    [3, "a fine, quiet film", "pos"],
    [4, "A  fine, quiet FILM", "pos"],
    [5, 'the "worst" café ever', "pos"],
    [6, "", "neg"],
    [7, "two\nlines; of text", ""],
]
EXPECTED = {
    "rows": 7,
    "duplicates": {"exact": 1, "near": 1, "examples": [["1", "3", "4"]], "classes": 1},
    "missing": {"text": {"count": 1, "rows": ["6"]}, "label": {"count": 1, "rows": ["7"]}},
    "conflicts": {"inputs": 1, "rows": 2, "examples": [["2", "5"]]},
    "classes": [{"name": "pos", "count": 4, "first_row": "1"}, {"name": "neg", "count": 2, "first_row": "2"}],
}


def table(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def profile(dataset, label=None, inputs=()):
    return inspect_data(dataset, None, label, inputs).datasets[0]


def counts(dataset):
    found = profile(dataset)
    return {name: asdict(found)[name] for name in EXPECTED}


RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
SAVED = {
    "clean.csv": table(),
    "excel.csv": "\ufeff" + table(delimiter=";", lineterminator="\r\n") + ";;\r\n",
    "code page.csv": table().encode("cp1252"),
    "title.csv": "Reviews,,\n,,\n" + table(),
    "title with a comma.csv": "Reviews, second batch\n" + table(delimiter=";"),
    "mixed line ends.csv": table().replace("\n", "\r\n", 2),
    "trailing separator.csv": table([[*row, ""] for row in (HEADER, *ROWS)]),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(delimiter="\t"),
    "it's [1] *.csv": table(),
    "clean.jsonl": LINES,
    "notepad.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "keys left out.jsonl": LINES.replace('"text": "", ', "").replace('"label": ""', '"label": null'),
    "array.json": json.dumps(RECORDS, indent=1),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_gives_the_same_counts(tmp_path, name):
    save(tmp_path / "it's 1 other.csv", "not,this\nfile,either\n")
    assert counts(save(tmp_path / name, SAVED[name])) == EXPECTED


def test_parquet_and_a_frame_give_the_same_counts(tmp_path):
    frame = pd.DataFrame(ROWS, columns=HEADER).astype({"label": "category"})
    frame.to_parquet(tmp_path / "rows.parquet")
    assert counts(tmp_path / "rows.parquet") == counts(frame) == EXPECTED


def test_many_files_are_one_dataset_whatever_the_order_of_their_columns(tmp_path):
    first = save(tmp_path / "a.csv", table([HEADER, *ROWS[:2]]))
    second = save(tmp_path / "b" / "c.csv", table([["Label", "Text", "ID"], *(row[::-1] for row in ROWS[2:])]))
    for dataset in (tmp_path, [first, second, first]):
        assert profile(dataset).duplicates.examples == [[f"{first}:1", f"{second}:1", f"{second}:2"]]
    assert profile(str(tmp_path / "a*.csv")).rows == 2


@settings(max_examples=15)
@given(st.lists(st.tuples(st.text('aAéÉ \t,"', max_size=3), st.sampled_from(["x", "X", "y", ""])), min_size=1))
def test_counts_agree_with_plain_python(tmp_path_factory, rows):
    rows = [("first", "x"), *((f"w{text}", label) for text, label in rows)]
    plain = [(" ".join(text.lower().split()), label.lower()) for text, label in rows]
    labels = defaultdict(set)
    for text, label in plain:
        labels[text] |= {label} - {""}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(counting, "_ROWS_PER_PASS", 4)
        found = profile(save(tmp_path_factory.getbasetemp() / "rows.csv", table([("text", "label"), *rows])))
    assert found.duplicates.exact == len(rows) - len(set(rows))
    assert found.duplicates.near == len(set(rows)) - len(set(plain))
    assert found.conflicts.inputs == sum(len(each) > 1 for each in labels.values())
    assert found.missing.get("label", Gap(0, [])).count == sum(not label for _, label in rows)


TEXTS = [f"some words about {i}" for i in range(40)]
NUMBERS = list(np.random.default_rng(0).normal(size=40))
TWO = [0, 1] * 20


@pytest.mark.parametrize(
    ("columns", "label", "inputs", "ignored"),
    [
        ({"Unnamed: 0": range(40), "Review": TEXTS, "Sentiment": TWO}, "Sentiment", ["Review"], ["Unnamed: 0"]),
        ({"tweet_id": range(0, 400, 10), "text": TEXTS, "source": TWO, "label": TWO}, "label", ["text"], ["tweet_id"]),
        ({"sentence1": TEXTS, "sentence2": TEXTS, "label": TWO}, "label", ["sentence1", "sentence2"], []),
        ({"prompt": TEXTS, "response": TEXTS, "category": TWO}, None, ["prompt"], []),
        ({"nr": range(40), "height": NUMBERS, "store_id": TWO, "sold": TWO}, "sold", ["height", "store_id"], ["nr"]),
        ({"user_id": range(0, 80, 2), "item_id": range(0, 120, 3), "label": TWO}, "label", ["user_id", "item_id"], []),
        ({"id": range(40), "label": TWO}, "label", ["id"], []),
        ({"a": NUMBERS, "b": NUMBERS}, None, ["a", "b"], []),
    ],
)
def test_columns_are_guessed(columns, label, inputs, ignored):
    found = profile(pd.DataFrame(columns))
    assert (found.label, found.inputs, found.ignored) == (label, inputs, ignored)


def test_the_users_columns_overrule_and_may_hold_sql(tmp_path):
    odd = "x\"); DROP TABLE rows1; --'/~"
    records = [{odd: "same", "label": i, "Verdict": i % 2} for i in range(4)]
    for path in (save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records))), pd.DataFrame(records)):
        found = profile(path, "verdict", odd)
        assert (found.label, found.duplicates.exact, found.conflicts.inputs) == ("Verdict", 2, 1)


def test_values_that_only_look_alike_are_not_duplicates(tmp_path):
    rows = [["a", "b"], ["ab", "c"], ["a", "bc"], ["c", "ab"], ["007", "x"], ["7", "x"]]
    assert profile(save(tmp_path / "a.csv", table(rows))).duplicates.examples == []
    assert profile(pd.DataFrame({"hash": [2**60, 2**60 + 1]})).duplicates.exact == 0


def test_lists_are_compared_whole(tmp_path):
    frame = pd.DataFrame({"pixels": [[0] * 2000, [0] * 1000 + [1] + [0] * 999, [0] * 2000], "label": [1, 1, 1]})
    frame.to_parquet(tmp_path / "a.parquet")
    for dataset in (frame, tmp_path / "a.parquet"):
        assert profile(dataset).duplicates.examples == [["1", "3"]]


def test_the_types_that_only_pandas_has():
    months = pd.PeriodIndex(["2024-01", "2024-02", "2024-01", None], freq="M")
    for column in (months, pd.cut([1, 9, 1, np.nan], 2), pd.arrays.SparseArray([0.5, 2.5, 0.5, np.nan])):
        found = profile(pd.DataFrame({"a": column}))
        assert (found.duplicates.examples, found.missing["a"].rows) == ([["1", "3"]], ["4"])


def test_gaps_in_a_wide_table():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 130)))
    frame.iloc[2, 129] = frame.iloc[4, 61] = np.nan
    assert profile(frame).missing == {"61": Gap(1, ["5"]), "129": Gap(1, ["3"])}


def test_a_tsv_whose_quotes_are_just_characters(tmp_path):
    assert profile(save(tmp_path / "a.tsv", 'text\tlabel\n"Well" he said\t1\n"open\t0\nthird\t1\n')).rows == 3


def test_overlap_across_formats_and_without_a_label(tmp_path):
    train = save(tmp_path / "train.csv", "size;colour;label\n1,5;Red;0\n2;blue;1\n")
    pd.DataFrame({"colour": ["green", "red", "blue"], "size": [1.5, 1.5, 2.0]}).to_parquet(tmp_path / "test.parquet")
    [found] = inspect_data(train, tmp_path / "test.parquet", None, ()).overlaps
    assert (found.shared, found.rows, found.examples) == (2, 3, [["2", "1"], ["3", "2"]])
    with pytest.raises(InputError, match="lacks 'colour'"):
        inspect_data(train, save(tmp_path / "other.csv", "size\n1\n"), None, ())


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no rows of data"),
        ("a.csv", "text,label\ngood,1\nso, so,0\nbad,0\n", "line 3 has 3 cells, and the header has 2"),
        ("a.csv", "text,label\ngood,1\nshort\nbad,0\n", "line 3 has 1 cell"),
        ("a.csv", "text,label\n" + "good,1\n" * 30_000 + "so, so,0\n", "line 30,002"),
        ("a.csv", 'text,label\n"open,1\nbad,0\n', "quote that is not closed"),
        ("a.csv", "text\nwell, no\nyes, maybe\n", "line 2 has 2 cells"),
        ("a.csv", "1.5,2.5,0\n3.5,4.5,1\n", "no header"),
        ("a.csv", "text,label\na,1\n".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "Line 2 of"),
        ("a.jsonl", '{"text": "a"}\n[1]\n', "not a JSON object"),
        ("a.json", "[1, 2]", "no JSON objects"),
        ("a.parquet", "text,label\n", "not a Parquet file"),
        ("a.parquet", "PAR1 and then nothing", "cannot be read"),
    ],
    ids=range(14),
)
def test_a_refusal_names_the_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        profile(save(tmp_path / name, content))


def test_other_refusals(tmp_path):
    first, second = save(tmp_path / "a.csv", table()), save(tmp_path / "b.csv", "x,y\n1,2\n")
    with pytest.raises(InputError, match="Did you mean 'label'"):
        profile(first, "lable")
    with pytest.raises(InputError, match="only the files of one dataset"):
        profile([first, second])
    with pytest.raises(InputError, match="does not exist"):
        profile(tmp_path / "none.csv")
    with pytest.raises(InputError, match="no rows"):
        profile(pd.DataFrame({"text": []}))
    with pytest.raises(InputError, match="not dict"):
        profile({"text": ["a"]})


def test_labels_that_differ_only_in_unicode_normalisation_or_spacing_are_one_class():
    labels = ["caf\u00e9 noir", "cafe\u0301 noir", "CAFE\u0301\u00a0 noir ", "th\u00e9"]
    found = profile(pd.DataFrame({"text": ["a b c"] * 3 + ["d e f"], "label": labels}))
    assert (found.conflicts.inputs, [each.count for each in found.classes]) == (0, [3, 1])
