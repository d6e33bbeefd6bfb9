"""Each number in a finding is in the user's data, at the step that is named, or says what it is."""

import re

import numpy as np
import pytest

from mlflow_doctor import Series
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.curves import RULES
from mlflow_doctor.testing import diagnose, make_run
from tests.curves import changed, falling, flat, noisy

STEPS = np.arange(600)
LATE = slice(400, None)


def through(levels, noise, seed):
    """A curve through these levels, which are evenly spread over the run."""
    return noisy(np.interp(STEPS, np.linspace(0, 599, len(levels)), levels), noise, seed)


def runs(seed):
    loss = falling(seed=seed)
    norms = flat(noise=0.2, seed=seed)
    rate = np.full(600, 1e-3)
    guess = flat(np.log(10), noise=0.005, seed=seed)
    return [
        {"loss": changed(loss, LATE, np.nan), "f1": changed(norms, 3, np.nan)},
        {"loss": loss + np.maximum(0, STEPS - 300) / 150, "grad_norm": norms},
        {"loss": changed(loss, [200, 450, 451], [9, 14, 21]), "grad_norm": changed(norms, [200, 450], [3e3, 1e5])},
        {"loss": through([2.5, 1, 0.5, 1.2, 2.4, 1.2, 0.5, 0.4], 0.04, seed)},
        {"loss": np.r_[falling(300, seed=seed), falling(300, seed=seed + 1)]},
        {"loss": changed(loss, LATE, 0), "grad_norm": changed(norms, LATE, 0)},
        {"loss": np.round(np.exp(-STEPS / 10), 4)},
        {"loss": guess, "val_loss": guess * 1.001, "grad_norm": flat(noise=1.5, seed=seed)},
        {"loss": falling(600, 6, np.log(10), 0.02, 0.005, seed), "accuracy": flat(0.1, seed=seed)},
        {"loss": through([5, 4.9], 0.002, seed), "lr": rate / 500},
        {"loss": falling(pace=0.02, seed=seed)},
        {"loss": loss, "val_loss": through([2.5, 1, 1.3, 1.6], 0.01, seed)},
        {"accuracy": through([0.5, 0.9, 0.95], 0.004, seed), "val_accuracy": through([0.6, 0.85, 0.7], 0.004, seed)},
        {"loss": falling(600, 2.3, 0.1, seed=seed), "val_loss": guess * 1.2},
        {"train_auc": through([0.7, 0.95, 0.99], 0.001, seed), "val_auc": flat(0.5, noise=0.01, seed=seed)},
        {"loss": falling(600, 2.3, 1e-3, 0.01, seed=seed), "val_loss": falling(600, 2.3, 1e-3, 0.01, seed=seed + 1)},
        {"loss": loss, "grad_norm": norms * 10 ** np.clip((STEPS - 400) / 20, 0, 5)},
        {"loss": loss, "grad_norm": norms * (5 * np.exp(-STEPS / 12) + 1e-9)},
        {"loss": changed(loss, LATE, flat(8, 200, seed=seed)), "lr": changed(rate, LATE, 0.1)},
        {"loss": falling(pace=0.05, seed=seed), "lr": np.maximum(0, rate * (1 - STEPS / 300))},
        {"lr": rate * (1 - STEPS / 300)},
        {"reward": through([0.1, 0.8, 0.1, 0.1], 0.05, seed)},
        {"reward": norms, "entropy": flat(0.005, seed=seed), "approx_kl": flat(2.8, seed=seed)},
        {"step_time": changed(flat(0.5, seed=seed), LATE, flat(2.0, 200, seed=seed))},
    ]


def findings(seed):
    steps = STEPS * (1 + seed % 7) + seed % 2
    for metrics in runs(seed):
        run = make_run({name: Series(name, steps, values) for name, values in metrics.items()})
        for rule in RULES:
            try:
                yield from ((run, found) for found in diagnose(rule, run))
            except NotChecked:
                continue


NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?(?:e-?\d+)?")
IS_A_STEP = re.compile(r"step (\d+(, | and ))*$")
SAYS_BEFORE = re.compile(r"median|smoothed|\bmean\b|chance is|factor of $")
SAYS_AFTER = re.compile(r"%| (times|more|is usual|of \d|(planned )?(point|step|spike|evaluation))")


def untrue(text, curves):
    """Return the numbers that pass for logged ones and are not.

    Among many noisy points a median is often met by chance, so a value with no step must be one that stands out.
    """
    wrong = []
    for clause in text.split("; "):
        for match in NUMBER.finditer(clause):
            before, after = clause[: match.start()], clause[match.end() :]
            step = re.match(r" at step (\d+)", after)
            if IS_A_STEP.search(before):
                is_true = any(int(match[0]) in each.steps for each in curves)
            elif step:
                is_true = any(match[0] == number(each.at(int(step[1]))) for each in curves)
            elif SAYS_BEFORE.search(before) or SAYS_AFTER.match(after):
                is_true = True
            else:
                is_true = any(match[0] in landmarks(each) for each in curves)
            if not is_true:
                wrong.append(match[0])
    return wrong


def landmarks(series):
    values = series.finite().values
    return {number(value) for part in (values, values[-50:]) for value in (part[0], part.min(), part.max())}


def test_the_check_tells_a_bare_median_from_a_logged_value():
    curves = [Series("loss", np.array([0, 10, 20]), np.array([5.0, 3.44, 2.0]))]
    assert untrue("from 3.44 at the start; 2 at step 10; since step 15", curves) == ["3.44", "2", "15"]
    assert untrue("from a median of 3.1; 2 at step 20, after 5", curves) == []


@pytest.mark.parametrize("seed", range(4))
def test_each_number_is_logged_or_says_what_it_is_and_each_finding_is_short(seed):
    rules = set()
    for run, found in findings(seed):
        rules.add(found.rule)
        assert untrue(f"{found.problem}; {found.explanation}", list(run.curves)) == [], found
        for seen in found.evidence:
            curves = [each for each in run.curves if each.name in (seen.metric, *seen.observation.split())]
            assert untrue(seen.observation, curves) == [], (found.rule, seen)
        assert len(found.problem) <= 100, found.problem
        assert len(found.explanation) <= 120 and found.explanation.count(". ") <= 1, found.explanation
        assert len(found.suggestions[0]) <= 120, found.suggestions
    assert rules == {rule.rule for rule in RULES}
