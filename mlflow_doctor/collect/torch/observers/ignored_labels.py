"""Observes whether a classification loss has any label that is not its `ignore_index`."""

from __future__ import annotations

import math

import torch

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.graph import CLASSIFICATION
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.tensors import readable
from mlflow_doctor.core.evidence.questions import LABELS, Labels


class IgnoredLabels(TorchObserver):
    measures = (LABELS,)

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        nodes = event.graph.of(*CLASSIFICATION)[:8]
        targets = [(node.saved("target"), node.setting("ignore_index")) for node in nodes]
        if not targets or any(target is None for target, _ in targets):
            if not event.graph.is_partial:
                self.count(LABELS, Labels.NOT_USED)
            return
        if not all(bool(torch.all(target == index)) for target, index in targets):
            self.count(LABELS, Labels.PRESENT)
            return
        # A mean over no labels is NaN, and a sum is 0. Any other value comes from other terms.
        loss = float(event.loss) if readable(event.loss) is not None and event.loss.numel() == 1 else 0.0
        scores = nodes[0].first.shape
        share = abs(loss) / math.log(max(2, scores[min(1, len(scores) - 1)])) if loss == loss != 0 else None
        self.count(
            LABELS, Labels.ALL_IGNORED if share is None else Labels.ONLY_OTHER_TERMS, location=self.loop.user_line(),
            measure=share, labels=targets[0][0].numel(), ignore_index=targets[0][1],
        )  # fmt: skip
