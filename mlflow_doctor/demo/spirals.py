"""A small network in NumPy that tells three spirals apart, so that the demo needs no torch."""

from __future__ import annotations

from functools import partial

import numpy as np

from mlflow_doctor.core.series import Floats, Ints
from mlflow_doctor.demo import DemoRun, Log

STEPS = 1500
CLASSES = 3
_BATCH_SIZE = 128
_HELD_OUT_ROWS = 1000
_MOMENTUM = 0.9
_LOG_EVERY = 10
_VALIDATE_EVERY = 100
_CORRUPT_STEP = 840
_RESUMED_AFTER = 800
_RATE_JUMP = 100


def spirals(count: int, random: np.random.Generator) -> tuple[Floats, Ints]:
    """Return noisy points on three spirals, and the spiral that each belongs to."""
    labels = random.integers(CLASSES, size=count)
    radius = random.uniform(0.1, 1, count)
    angle = labels * 2 * np.pi / CLASSES + 4 * radius + random.normal(0, 0.55, count)
    return 2 * radius[:, None] * np.c_[np.cos(angle), np.sin(angle)], labels


def _loss_and_gradients(weights: list[Floats], inputs: Floats, labels: Ints) -> tuple[float, list[Floats]]:
    first, first_bias, second, second_bias, last = weights
    lower = np.maximum(inputs @ first + first_bias, 0)
    upper = np.maximum(lower @ second + second_bias, 0)
    scores = upper @ last
    scores -= scores.max(1, keepdims=True)
    log_chances = scores - np.log(np.exp(scores).sum(1, keepdims=True))
    error = (np.exp(log_chances) - np.eye(CLASSES)[labels]) / len(labels)
    at_upper = error @ last.T * (upper > 0)
    at_lower = at_upper @ second.T * (lower > 0)
    gradients = [inputs.T @ at_lower, at_lower.sum(0), lower.T @ at_upper, at_upper.sum(0), upper.T @ error]
    return -float(log_chances[np.arange(len(labels)), labels].mean()), gradients


def _train(log: Log, lr: float, rows: int, fault: str = "") -> None:
    random = np.random.default_rng(0)
    inputs, labels = spirals(rows, random)
    held_out = spirals(_HELD_OUT_ROWS, random)
    shapes_and_scales = (((2, 48), 0.7), (48, 0), ((48, 48), 0.2), (48, 0), ((48, CLASSES), 0.01))
    weights = [np.asarray(random.normal(0, scale, shape)) for shape, scale in shapes_and_scales]
    speeds = [np.zeros_like(weight) for weight in weights]
    for step in range(1, STEPS + 1):
        picks = random.integers(rows, size=_BATCH_SIZE)
        batch = inputs[picks]
        if fault == "nan" and step == _CORRUPT_STEP:
            batch = batch * np.nan
        rate = lr
        if fault == "lr-jump" and step > _RESUMED_AFTER:
            rate = lr * _RATE_JUMP
        with np.errstate(all="ignore"):
            loss, gradients = _loss_and_gradients(weights, batch, labels[picks])
            for weight, speed, gradient in zip(weights, speeds, gradients, strict=True):
                speed[...] = _MOMENTUM * speed + gradient
                weight -= rate * speed
            if step % _LOG_EVERY == 0 or step == 1:
                norm = float(np.sqrt(sum((gradient**2).sum() for gradient in gradients)))
                metrics = {"loss": loss, "grad_norm": norm, "lr": rate}
                if step % _VALIDATE_EVERY == 0:
                    metrics["val_loss"] = _loss_and_gradients(weights, *held_out)[0]
                log(metrics, step)


def _training(name: str, story: str, lr: float = 0.02, rows: int = 5000, fault: str = "") -> DemoRun:
    params = {"lr": lr, "train_rows": rows, "num_classes": CLASSES, "max_steps": STEPS}
    return DemoRun(name, story, params, partial(_train, lr=lr, rows=rows, fault=fault))


TRAININGS = [
    _training("baseline", "nothing is wrong"),
    _training("gentler-rate", "nothing is wrong", lr=0.005),
    _training("bad-resume", "the learning rate jumps 100-fold halfway", fault="lr-jump"),
    _training("corrupt-row", "one batch holds a NaN", fault="nan"),
    _training("timid-rate", "the learning rate is 1e-6", lr=1e-6),
    _training("tiny-dataset", "there are only 40 training rows", rows=40),
]
