"""The same spirals in PyTorch, with bugs that no curve shows."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import nn

from mlflow_doctor.demo import DemoRun, Log
from mlflow_doctor.demo.spirals import CLASSES, spirals

_STEPS = 400
_BATCH_SIZE = 128
_RATE = 3e-3
_LOG_EVERY = 5


def _train(log: Log, bug: str = "") -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    inputs, labels = map(torch.as_tensor, spirals(5000, np.random.default_rng(0)))
    model = nn.Sequential(nn.Linear(2, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), lr=_RATE)
    if bug == "new-head":
        model[-1] = nn.Linear(48, CLASSES)
    for step in range(_STEPS):
        picks = torch.randint(len(inputs), (_BATCH_SIZE,))
        scores = model(inputs[picks].float())
        if bug == "softmax":
            scores = scores.softmax(1)
        loss = nn.functional.cross_entropy(scores, labels[picks])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % _LOG_EVERY == 0:
            log({"loss": loss.item()}, step)


TRAININGS = [
    DemoRun(name, story, {"lr": _RATE, "num_classes": CLASSES}, partial(_train, bug=bug))
    for name, story, bug in (
        ("torch-baseline", "nothing is wrong", ""),
        ("torch-new-head", "the last layer was replaced after the optimizer was made", "new-head"),
        ("torch-softmax", "softmax is applied before cross_entropy", "softmax"),
    )
]
