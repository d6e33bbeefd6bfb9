"""Measures predictions against their labels, beside what a blind guess would get."""

from __future__ import annotations

import math

import numpy as np

from mlflow_doctor.collect.rows.sample import rounded
from mlflow_doctor.core.evidence.rows import Quality


def measure_classes(found: Quality, labels: np.ndarray, guesses: np.ndarray) -> None:
    """Add the measures of predicted classes."""
    classes, class_of_row, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    is_right = labels == guesses
    answers, frequencies = np.unique(guesses, return_counts=True)
    shares = dict(zip(answers.tolist(), (frequencies / len(guesses)).tolist(), strict=True))
    blind_recalls = np.array([shares.get(each, 0.0) for each in classes.tolist()])
    found.answers = len(answers)
    found.classes = len(classes)
    found.rarest = int(sizes.min())
    found.accuracy = rounded(is_right.mean())
    found.majority = rounded(sizes.max() / len(labels))
    found.mean_recall = rounded((np.bincount(class_of_row, is_right) / sizes).mean())
    found.recall_noise = rounded(math.sqrt((blind_recalls * (1 - blind_recalls) / sizes).sum()) / len(classes))


def measure_ranking(found: Quality, labels: np.ndarray, scores: np.ndarray) -> None:
    """Add the AUC of scores for one of two classes. Which one is not known, so it is never below a half."""
    is_positive = labels == labels[0]
    positives = int(is_positive.sum())
    negatives = len(labels) - positives
    if len(np.unique(labels)) != 2 or not np.isfinite(scores).all():
        return
    _, value_of_row, ties = np.unique(scores, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(ties) - (ties - 1) / 2)[value_of_row]
    auc = (ranks[is_positive].sum() - positives * (positives + 1) / 2) / (positives * negatives)
    found.classes = 2
    found.rarest = min(positives, negatives)
    found.auc = rounded(max(auc, 1 - auc))
    found.auc_noise = rounded(math.sqrt((len(labels) + 1) / (12 * positives * negatives)))


def measure_numbers(found: Quality, labels: np.ndarray, guesses: np.ndarray, trained: np.ndarray | None) -> None:
    """Add the measures of a regression. `trained` are the training labels, if the guesses are on their scale."""
    blind_error = labels.var()
    if not blind_error > 0 or not np.isfinite(guesses).all():
        return
    if trained is not None and trained.std() > 0:
        blind_error = ((labels - trained.mean()) ** 2).mean()
        found.label_factor = rounded(labels.std() / trained.std())
    found.answers = len(np.unique(guesses))
    found.r2 = rounded(1 - ((labels - guesses) ** 2).mean() / blind_error)
