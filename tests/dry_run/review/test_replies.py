"""Recorded replies, good and bad."""

import random
from pathlib import Path

import pytest

from mlflow_doctor.dry_run.review.patches import patches_for
from mlflow_doctor.dry_run.review.replies import read_reply
from mlflow_doctor.dry_run.review.reviewers import ReviewerFailed, prompt_for

REPLIES = Path(__file__).with_name("replies")


def read(name, listing):
    return read_reply((REPLIES / f"{name}.txt").read_text(), "reader", listing)


def test_json_is_found_inside_other_text(ranking):
    found = [(each.place, each.confidence) for each in read("found", ranking).suspicions]
    assert found == [("train.py:9", "high"), ("train.py:22", "low"), ("train.py:26", "low")]


def test_the_last_answer_inside_a_programs_own_json_counts(ranking):
    assert [(each.place, each.confidence) for each in read("wrapped", ranking).suspicions] == [("train.py:9", "medium")]


def test_what_is_not_in_the_listing_is_dropped(ranking):
    review = read("invented", ranking)
    assert (review.suspicions, review.dropped) == ([], 6)


@pytest.mark.parametrize("name", ["prose", "cut"])
def test_a_reply_without_findings_is_a_failure(name, ranking):
    with pytest.raises(ReviewerFailed, match="no JSON"):
        read(name, ranking)


def test_an_echo_of_the_prompt_is_no_answer(ranking):
    with pytest.raises(ReviewerFailed):
        read_reply(prompt_for(ranking.text), "cat", ranking)


def test_a_fix_becomes_a_patch_with_the_lines_indentation(ranking):
    assert patches_for(read("found", ranking), ranking)["train.py:9"].as_diff()[3:6] == [
        "     ranks = np.arange(len(relevance))",
        "-    gain = relevance / np.log2(ranks + 3)",
        "+    gain = relevance / np.log2(ranks + 2)",
    ]


def test_a_fix_that_is_not_python_gives_no_patch(ranking):
    assert patches_for(read("markup", ranking), ranking) == {}


def test_a_damaged_reply_names_only_listed_lines_or_fails(ranking):
    generator = random.Random(0)
    whole = (REPLIES / "found.txt").read_text()
    kept = 0
    for _ in range(500):
        start = generator.randrange(len(whole))
        reply = whole[:start] + generator.choice(['"', "{", "7", "", "null"]) + whole[start + generator.randrange(9) :]
        try:
            suspicions = read_reply(reply, "reader", ranking).suspicions
        except ReviewerFailed:
            continue
        kept += len(suspicions)
        assert all((each.file, each.line) in ranking.statements for each in suspicions)
    assert kept
