"""Finds the lookups whose next tokens are the labels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mlflow_doctor.collect.loop.values import has_base
from mlflow_doctor.collect.torch import tokens
from mlflow_doctor.core.series import Ints
from mlflow_doctor.dry_run.experiments.losses import CLASSIFICATION
from mlflow_doctor.dry_run.experiments.passes import Changes, Lookup
from mlflow_doctor.dry_run.experiments.recording import Input
from mlflow_doctor.dry_run.experiments.replay import Replay


@dataclass
class NextTokens:
    """Token ids, of which each labelled position must predict the next."""

    lookup: Lookup
    is_sequence_first: bool
    scored: Tensor
    """The positions that have a label, with a row for each sequence."""

    def as_rows(self, values: Tensor) -> Tensor:
        """Turn a matrix that is laid out as the ids into one with a row for each sequence, or back."""
        if self.is_sequence_first:
            return values.T
        return values


def find_next_tokens(replay: Replay) -> list[NextTokens]:
    """Return the distinct ids whose next tokens are the labels. The last come first, as a decoder usually is last."""
    candidates = list(_targets(replay))
    found: list[NextTokens] = []
    for lookup in reversed(replay.baseline.lookups):
        ids = lookup.ids.cpu().numpy()
        if ids.ndim != 2 or not tokens.are_tokens(ids):
            continue
        if any(torch.equal(each.lookup.ids, lookup.ids) for each in found):
            continue
        for targets in candidates:
            aligned = tokens.align(ids, targets.ravel())
            if aligned and aligned.offset == 1:
                scored = torch.as_tensor(aligned.targets != tokens.IGNORED)
                found.append(NextTokens(lookup, aligned.ids is not ids, scored))
                break
    return found


def changed_lookups(replay: Replay, lookup: Lookup, where: Tensor) -> Changes:
    """Return other tokens at those places, for each embedding that is given these ids."""
    changes = {}
    for number, each in enumerate(replay.baseline.lookups):
        if torch.equal(each.ids, lookup.ids):
            changes[number] = torch.where(where.to(each.ids.device), (each.ids + 1) % each.vocabulary, each.ids)
    return changes


def _targets(replay: Replay) -> Iterator[Ints]:
    for loss in replay.baseline.losses:
        target = loss.arguments["target"]
        if loss.function in CLASSIFICATION and not target.is_floating_point():
            yield target.masked_fill(target == loss.arguments["ignore_index"], tokens.IGNORED).cpu().numpy()

    # The loss may be written by hand, or computed in chunks. Its labels are then among the step's other inputs.
    placeholders = (each for call in replay.recording.calls for each in call.placeholders())
    given = [each.value for each in placeholders if isinstance(each, Input) and each.value.dtype == torch.int64]
    labels = [np.maximum(each.cpu().numpy(), tokens.IGNORED) for each in given if each.dim()]
    yield from labels
    if any(map(_shifts_its_labels, replay.recording.modes)):
        # The ids are their own next tokens too, so labels are a further matrix of their shape.
        for shape in {each.shape for each in labels if each.ndim == 2}:
            matrices = [each for each in labels if each.shape == shape and each.max() > 1]
            yield from map(tokens.shifted, matrices[1:])


def _shifts_its_labels(module: torch.nn.Module) -> bool:
    """Whether the module takes the ids themselves as labels, as Hugging Face's causal language models do."""
    return has_base(module, "GenerationMixin") and not module.config.is_encoder_decoder
