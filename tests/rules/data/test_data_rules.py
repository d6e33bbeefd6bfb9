"""The rules, on the evidence of real DataFrames."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mlflow_doctor.engine.preflight import inspect_data
from mlflow_doctor.rules import ClassImbalance, ConflictingLabels, DuplicateRows, MissingValues, SplitLeakage
from mlflow_doctor.rules.data import RULES
from mlflow_doctor.testing import assert_fires, assert_quiet, assert_skipped, diagnose, make_run


def reviews(count=400, first=0, labels=("good", "bad")):
    numbers = range(first, first + count)
    return pd.DataFrame(
        {"text": [f"review number {i}" for i in numbers], "label": [labels[i % len(labels)] for i in numbers]}
    )


def run_with(frame, held_out=None, asked=True):
    return make_run(evidence=[replace(inspect_data(frame, held_out, None, ()), asked=asked)])


def mended(frame, suggestion):
    """The frame after the code that a suggestion ends with."""
    names = {"df": frame}
    exec(suggestion[suggestion.index("df = ") :], names)
    return names["df"]


def test_clean_data_has_no_finding():
    run = run_with(reviews(), reviews(first=400))
    assert [found for rule in RULES for found in diagnose(rule, run)] == []


def test_duplicates_and_their_fix():
    shouted = reviews(3).assign(text=lambda frame: frame["text"].str.upper())
    frame = pd.concat([reviews(), reviews(5), shouted], ignore_index=True).rename_axis("id").reset_index()
    found = assert_fires(DuplicateRows, run_with(frame), severity="warning")
    assert (found.count, len(mended(frame, found.suggestions[0]))) == (8, 400)
    assert_fires(DuplicateRows, run_with(pd.concat([reviews(), reviews(1)])), severity="info")


def test_conflicts_and_their_fix():
    frame = pd.concat([reviews(), reviews(3, labels=["odd"])], ignore_index=True)
    found = assert_fires(ConflictingLabels, run_with(frame))
    assert (found.count, len(mended(frame, found.suggestions[0]))) == (3, 397)
    assert "rows 1 and 401" in found.evidence[1].observation


def test_missing_labels_and_their_fix():
    frame = reviews()
    frame.loc[:4, "label"] = [None, " ", None, "", None]
    found = assert_fires(MissingValues, run_with(frame))
    assert (found.count, len(mended(frame, found.suggestions[0]))) == (5, 395)


def test_gaps_that_are_normal():
    instructions = pd.DataFrame({"instruction": reviews()["text"], "input": "", "output": reviews()["text"]})
    assert_quiet(MissingValues, run_with(instructions))
    features = pd.DataFrame({"a": np.arange(100) / 7, "b": [np.nan, 0.5] * 50, "label": [0, 1] * 50})
    assert_fires(MissingValues, run_with(features))
    assert_quiet(MissingValues, run_with(features, asked=False))


def test_a_few_discrete_features_repeat_by_chance():
    table = pd.DataFrame(np.random.default_rng(0).integers(0, 3, (600, 4)), columns=["a", "b", "c", "label"])
    run = run_with(table[:500], table[500:])
    for rule in (DuplicateRows, ConflictingLabels, SplitLeakage):
        assert_fires(rule, run, severity="info")


def test_copies_do_not_pass_for_chance_however_many_there_are():
    for column in ({"a": np.arange(200) / 7}, {"text": ["hello", "bye"]}):
        assert_fires(DuplicateRows, run_with(pd.concat([pd.DataFrame(column)] * 5)))


def test_imbalance_gives_the_weights():
    frame = reviews(labels=["rare", *["common"] * 19])
    found = assert_fires(ClassImbalance, run_with(frame), severity="warning")
    assert found.evidence[1].observation == "20 of 400 rows (5.0%), weight 10"
    assert_fires(ClassImbalance, run_with(frame, asked=False), severity="info")
    extreme = run_with(reviews(labels=["rare", *["common"] * 199]), asked=False)
    assert "square roots, up to 10" in assert_fires(ClassImbalance, extreme).suggestions[0]
    assert "the same 'label'" in assert_fires(ClassImbalance, run_with(reviews(labels=["good"]))).problem


def test_a_measurement_or_free_text_has_no_classes():
    for target in (np.arange(400) / 7, np.arange(400) % 60 * 1000, reviews(first=400)["text"]):
        run = run_with(pd.DataFrame({"text": reviews()["text"], "target": target}))
        assert_skipped(ClassImbalance, run)
        assert_skipped(ConflictingLabels, run)


def test_leakage():
    found = assert_fires(SplitLeakage, run_with(reviews(), reviews(100, first=390)), severity="warning")
    assert found.count == 10
    assert found.evidence[0].observation.startswith("row 1 is training row 391")
    assert_fires(SplitLeakage, run_with(reviews(), reviews(100)), severity="critical")
    assert_skipped(SplitLeakage, run_with(reviews()))


def test_oversampling_after_the_split_is_info():
    even = pd.concat([reviews(300, labels=["good"]), *[reviews(100, first=300, labels=["bad"])] * 3])
    assert_fires(DuplicateRows, run_with(even, reviews(first=400)), severity="info")
    assert_fires(DuplicateRows, run_with(even), severity="warning")
    assert_fires(DuplicateRows, run_with(pd.concat([reviews()] * 2), reviews(first=400)), severity="warning")
