"""LightGBM and XGBoost under autologging, with only a validation set, as they are usually called."""

import mlflow
import numpy as np
import pandas as pd
from sklearn.datasets import make_classification

from benchmarks.verdicts.cases import case


@case("lightgbm-healthy", library="lightgbm")
@case("lightgbm-overfit", "overfitting", library="lightgbm", rounds=200, rate=0.2)
@case("lightgbm-leak", "target-leak", says="refund", library="lightgbm", fault="leak")
@case("lightgbm-auc", library="lightgbm", metric="auc")
@case("xgboost-healthy", library="xgboost")
@case("xgboost-slow", library="xgboost", rate=0.002)
@case("xgboost-overfit", "overfitting", library="xgboost", rounds=200, rate=0.4)
@case("xgboost-leak", "target-leak", says="refund", library="xgboost", fault="leak")
@case("xgboost-auc", library="xgboost", metric="auc")
@case("xgboost-auc-shuffled", "not-learning", library="xgboost", metric="auc", fault="shuffled")
@case("xgboost-shuffled", "not-learning", library="xgboost", fault="shuffled")
def boost(seed: int, library: str, rounds: int = 40, rate: float = 0.1, metric: str = "", fault: str = "") -> None:
    features, labels = make_classification(3000, 20, n_informative=8, flip_y=0.15, random_state=seed)
    table = pd.DataFrame(features).add_prefix("f")
    if fault == "leak":
        table["refund"] = labels
    if fault == "shuffled":
        labels = np.random.default_rng(seed).permutation(labels)
    getattr(mlflow, library).autolog(log_models=False, log_datasets=False, silent=True)
    common = {"n_estimators": rounds, "learning_rate": rate, "n_jobs": 1}
    train, held_out = (table[:2250], labels[:2250]), [(table[2250:], labels[2250:])]
    if library == "lightgbm":
        from lightgbm import LGBMClassifier

        LGBMClassifier(**common, num_leaves=63, verbose=-1, metric=metric or None).fit(*train, eval_set=held_out)
    else:
        from xgboost import XGBClassifier

        XGBClassifier(**common, eval_metric=metric or None).fit(*train, eval_set=held_out, verbose=False)
