"""XGBoost numbers its evaluation sets, and does not say which one it trains on."""

import numpy as np

from tests.curves import follow

ROUNDS = np.arange(100)
FITTED = 0.05 + 0.6 * np.exp(-ROUNDS / 25)
HELD_OUT = np.interp(ROUNDS, [0, 30, 99], [0.66, 0.35, 0.5])


def roles(report):
    return [summary.role for summary in report.metrics.values()]


def test_the_first_of_two_sets_is_the_training_set():
    _, report = follow({"validation_0-logloss": FITTED, "validation_1-logloss": HELD_OUT})
    assert roles(report) == ["loss", "eval_loss"]
    assert report.flagged_rules == ["overfitting"]


def test_but_not_if_it_is_alone_or_behaves_as_held_out_or_the_user_says_otherwise():
    assert roles(follow({"validation_0-logloss": FITTED})[1]) == ["eval_loss"]
    for second in (FITTED, HELD_OUT + 0.01):
        warnings, report = follow({"validation_0-logloss": HELD_OUT, "validation_1-logloss": second})
        assert roles(report) == ["eval_loss", "eval_loss"]
        assert [found.rule for _, found in warnings] == ["overfitting"] * (second is not FITTED)
    both = {"validation_0-logloss": FITTED, "validation_1-logloss": HELD_OUT}
    assert roles(follow(both, config={"roles": {"eval_loss": "validation_*"}})[1]) == ["eval_loss", "eval_loss"]
