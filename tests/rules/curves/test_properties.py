"""A verdict must not depend on the units of the loss, on where steps begin, or on how often they are logged."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlflow_doctor import Series
from mlflow_doctor.core.config import Config
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.testing import make_run
from tests.curves import changed, falling, flat, follow, noisy

STEPS = np.arange(1200)
RULES = RuleSet(Config())
CASES = {
    None: lambda seed: {"loss": falling(1200, seed=seed), "val_loss": falling(1200, noise=0.01, seed=seed + 1)},
    "non-finite": lambda seed: {"loss": changed(falling(1200, seed=seed), slice(700, None), np.nan)},
    "divergence": lambda seed: {"loss": falling(1200, seed=seed) + np.maximum(0, STEPS - 600) / 200},
    "loss-spike": lambda seed: {"loss": changed(falling(1200, seed=seed), 840, 40)},  # which every thinning keeps
    "loss-collapse": lambda seed: {"loss": changed(falling(1200, seed=seed), slice(700, None), 0)},
    "not-learning": lambda seed: {"loss": flat(5, 1200, 0.01, seed), "val_loss": np.full(1200, 5.0)},
    "overfitting": lambda seed: {
        "loss": falling(1200, floor=0.1, pace=0.3, seed=seed),
        "val_loss": noisy(np.interp(STEPS, [0, 400, 1199], [2.5, 1, 1.6]), 0.01, seed),
    },
}


@settings(max_examples=150)
@given(
    rule=st.sampled_from(list(CASES)),
    seed=st.integers(0, 10_000),
    decades=st.floats(-6, 6),
    shift=st.sampled_from([0, 1, 1000, 10**7]),
    stretch=st.sampled_from([1, 10, 1000]),
    thinning=st.sampled_from([1, 2, 5, 20]),
)
def test_the_verdict_survives_rescaling_shifting_and_thinning(rule, seed, decades, shift, stretch, thinning):
    steps = STEPS[::thinning] * stretch + shift
    metrics = {
        name: Series(name, steps, values[::thinning] * 10**decades) for name, values in CASES[rule](seed).items()
    }
    causes = [found.rule for found in judge(make_run(metrics), RULES).causes if found.severity != "info"]
    assert causes == ([rule] if rule else [])


ANYTHING = st.lists(
    st.tuples(st.integers(-5, 300), st.floats() | st.sampled_from([0.0, 1.0, 2.0, 1e-320, 1e308])), max_size=70
)


@settings(max_examples=250)
@given(
    metrics=st.dictionaries(st.sampled_from(["loss", "val_loss", "grad_norm", "lr", "step_time"]), ANYTHING),
    ordered=st.booleans(),
    finished=st.booleans(),
)
def test_no_rule_or_display_fails_on_any_numbers(metrics, ordered, finished):
    from mlflow_doctor.render import html
    from mlflow_doctor.render import metrics as rows

    series = {}
    for name, points in metrics.items():
        steps = np.arange(len(points)) * 20 if ordered else np.array([step for step, _ in points], np.int64)
        series[name] = Series(name, steps, np.array([value for _, value in points], float), 1e9 + steps)
    report = judge(make_run(series, finished=finished), RULES)
    assert [skip for skip in report.skipped if skip.reason.startswith("the rule failed")] == []
    assert html.page(report).endswith("</html>")
    assert all(rows.sparkline(each) for each in report.run.curves)


@pytest.mark.parametrize(
    "metrics",
    [
        pytest.param(lambda seed: {"loss": falling(40, 2, 1, 5, 0.35, seed)}, id="the first points of a noisy loss"),
        pytest.param(
            lambda seed: {
                "loss": falling(40, 2, 1, 0.4, seed=seed),
                "val_loss": falling(40, 2.3, 1.3, 0.07, 0.12, seed + 999),
            },
            id="a noisy validation loss that has levelled off",
        ),
    ],
)
def test_noise_alone_rarely_draws_a_warning_however_often_it_is_looked_at(metrics):
    config = {"select": "divergence,loss-spike,lr-too-high,overfitting"}
    assert sum(bool(follow(metrics(seed), config=config)[0]) for seed in range(100)) <= 5
