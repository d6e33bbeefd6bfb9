"""Finds the lookup whose next tokens are the labels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mlflow_doctor.collect.torch import tokens
from mlflow_doctor.core.series import Ints
from mlflow_doctor.dry_run.experiments.leaks import other_tokens
from mlflow_doctor.dry_run.experiments.losses import CLASSIFICATION
from mlflow_doctor.dry_run.experiments.nested import leaves
from mlflow_doctor.dry_run.experiments.recording import Input
from mlflow_doctor.dry_run.experiments.replay import Changes, Lookup, Replay


@dataclass
class NextTokens:
    lookup: Lookup
    is_sequence_first: bool
    scored: Any
    """The positions that have a label, with a row for each sequence."""


def find_next_tokens(replay: Replay) -> NextTokens | None:
    """The last lookup is tried first, since a translator's decoder follows its encoder."""
    candidates = list(_targets(replay))
    for lookup in reversed(replay.baseline.lookups):
        if lookup.ids.dim() != 2 or not tokens.are_tokens(ids := lookup.ids.cpu().numpy()):
            continue
        for targets in candidates:
            if (aligned := tokens.align(ids, targets.ravel())) and aligned.offset == 1:
                return NextTokens(lookup, aligned.ids is not ids, torch.as_tensor(aligned.targets != tokens.IGNORED))
    return None


def changed_lookups(replay: Replay, lookup: Lookup, where: Any) -> Changes:
    """Other tokens at those places, for each embedding that is given these ids."""
    return {
        number: other_tokens(each.ids, where, each.vocabulary)
        for number, each in enumerate(replay.baseline.lookups)
        if torch.equal(each.ids, lookup.ids)
    }


def _targets(replay: Replay) -> Iterator[Ints]:
    for loss in replay.baseline.losses:
        if loss.function in CLASSIFICATION and not (target := loss.arguments["target"]).is_floating_point():
            yield target.masked_fill(target == loss.arguments["ignore_index"], tokens.IGNORED).cpu().numpy()
    # The loss may be written by hand, or computed in chunks.
    is_causal_lm = any(type(each).__name__.endswith(("ForCausalLM", "LMHeadModel")) for each in replay.recording.modes)
    for _, given in (each for call in replay.recording.calls for each in leaves(call.arguments, Input)):
        if given.value.dtype == torch.int64 and given.value.dim():
            labels = np.maximum(given.value.cpu().numpy(), tokens.IGNORED)
            yield tokens.shifted(labels) if is_causal_lm and given.name == "labels" and labels.ndim == 2 else labels
