"""Small tables to fit on."""

import mlflow
import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB


def random(seed=0):
    return np.random.default_rng(seed)


def churn(rows=1000, positives=0.4):
    """Six columns in their own units, of which three bear on the label."""
    draw = random()
    plain = draw.normal(size=(rows, 6))
    margin = plain[:, 0] + plain[:, 1] - plain[:, 2] + draw.normal(size=rows)
    table = pd.DataFrame(plain * [10, 300, 4, 50, 20, 7] + [40, 2000, 12, 400, -90, 150], columns=list("abcdef"))
    return table, pd.Series((margin > np.quantile(margin, 1 - positives)).astype(int))


def prices(rows=1000):
    table, _ = churn(rows)
    return table, np.exp(12 + (table.a - 40) / 30 + (table.b - 2000) / 900 + random(1).normal(size=rows) / 10)


def walk(rows=800):
    return 100 + random().normal(size=rows).cumsum()


def split(*tables, **options):
    return train_test_split(*tables, random_state=0, **options)


def train(X, y, model=None):
    X_train, X_test, y_train, y_test = split(X, y)
    if model is None:
        model = GaussianNB()
    model.fit(X_train, y_train).score(X_test, y_test)
    return model


def log_model(model, **options):
    """Naming the requirements spares the process that MLflow would start to infer them."""
    return mlflow.sklearn.log_model(
        model, name="model", pip_requirements=["scikit-learn"], serialization_format="cloudpickle", **options
    )
