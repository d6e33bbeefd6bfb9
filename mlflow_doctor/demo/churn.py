"""A forest that predicts which customers leave, fitted with scikit-learn."""

from functools import partial

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import recall_score
from sklearn.model_selection import train_test_split

from mlflow_doctor.demo import DemoRun, Log

_CUSTOMERS = 2000
_TREES = 20


def _oversampled(features: np.ndarray, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows with copies of those who left, until they are as many as those who stayed."""
    copies = np.random.default_rng(0).choice(np.flatnonzero(left), len(left) - 2 * left.sum())
    return np.concatenate([features, features[copies]]), np.concatenate([left, left[copies]])


def _fit(log: Log, oversample_first: bool) -> None:
    chance = np.random.default_rng(0)
    features = chance.normal(size=(_CUSTOMERS, 6))
    left = features[:, 0] - features[:, 1] + chance.normal(size=_CUSTOMERS) > 2
    if oversample_first:
        features, left = _oversampled(features, left)
    train, test, left_train, left_test = train_test_split(features, left, random_state=0)
    if not oversample_first:
        train, left_train = _oversampled(train, left_train)
    model = RandomForestClassifier(_TREES, random_state=0).fit(train, left_train)
    log({"test_recall": recall_score(left_test, model.predict(test))}, 0)


TRAININGS = [
    DemoRun("churn-baseline", "nothing is wrong", {"trees": _TREES}, partial(_fit, oversample_first=False)),
    DemoRun(
        "churn-oversampled",
        "the rare class is oversampled before the split, and recall looks superb",
        {"trees": _TREES},
        partial(_fit, oversample_first=True),
    ),
]
