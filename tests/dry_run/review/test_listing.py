"""A listing holds the lines that ran, with what they made, and nothing of the data."""

import re

import pytest

from tests.dry_run.review import scripts


def row(text, code):
    return next(line for line in text.splitlines() if code in line and re.match(r" *\d+  ", line))


def test_a_script_without_torch_is_listed_with_its_shapes(ranking):
    assert row(ranking.text, "gain = relevance").startswith(" 9      gain")
    assert row(ranking.text, "ranks = np").endswith("#> ranks int64[40] 0..39")
    assert "float64[40, 2]" in row(ranking.text, "features = np.array")


@pytest.mark.parametrize("code", ["import numpy", "dead code", "features[:1000]"])
def test_what_did_not_run_is_left_out(code, ranking):
    assert code not in ranking.text


@pytest.mark.parametrize("private", scripts.PRIVATE)
def test_no_secret_and_no_value_of_the_data_is_listed(private, ranking, training):
    assert private not in ranking.text + training().text


@pytest.mark.parametrize(
    "words",
    ["rate=0.05", "0.weight [24, 2]", "SGD(lr=0.05", "chance among 2 classes is 0.693", "missing-zero-grad"],
)
def test_it_starts_with_what_is_known(words, training):
    assert words in training().text.partition("## Code")[0]


def test_a_workers_lines_are_listed(training):
    assert "in a DataLoader worker" in row(training().text, "def __getitem__")
    assert "float32[2]" in row(training().text, "features = torch.tensor")


def test_the_evaluation_is_reached_and_the_resume_is_marked(training):
    assert "#> accuracy float32[]" in row(training().text, "accuracy = evaluate()")
    assert row(training().text, "load_state_dict").endswith("#> not run")


def test_past_the_budget_the_lines_nearest_the_loss_stay(training):
    code, _, left_out = training(most_lines=22).text.partition("## Left out")
    assert "cross_entropy(scores" in code and "load_state_dict" not in code
    assert "resume" in left_out
