"""Observes whether a classification loss has any label that is not its `ignore_index`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from mlflow_doctor import events
from mlflow_doctor.core.evidence.questions import LABELS, Labels
from mlflow_doctor.observing import LoopObserver, Node, listen, operations, readable

_MOST_LOSSES = 8


class IgnoredLabels(LoopObserver):
    """Counts the sampled batches with and without a label."""

    measures = (LABELS,)

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        losses = event.graph.of(*operations.CLASSIFICATION)[:_MOST_LOSSES]
        if not losses or any(loss.saved("target") is None for loss in losses):
            if not event.graph.is_partial:
                self.count(LABELS, Labels.NOT_USED)
            return
        if any(map(_has_label, losses)):
            self.count(LABELS, Labels.PRESENT)
            return

        share = _share_of_a_guess(event.loss, losses[0])
        answer = Labels.ONLY_OTHER_TERMS
        if share is None:
            answer = Labels.ALL_IGNORED
        self.count(
            LABELS,
            answer,
            location=self.loop.loss_line("classes"),
            measure=share,
            labels=torch.numel(losses[0].saved("target")),
            ignore_index=losses[0].setting("ignore_index"),
        )


def _has_label(loss: Node) -> bool:
    return bool(torch.any(loss.saved("target") != loss.setting("ignore_index")))


def _share_of_a_guess(total: Tensor, loss: Node) -> float | None:
    """Return what other terms add to the total, over the loss of a uniform guess, or None if they add nothing."""
    if readable(total) is None or total.numel() != 1:
        return None
    size = abs(float(total))
    if math.isnan(size) or size == 0:  # A mean over no labels is NaN, and a sum is 0.
        return None
    scores = loss.first.shape
    classes = scores[min(1, len(scores) - 1)]
    return size / math.log(max(2, classes))
