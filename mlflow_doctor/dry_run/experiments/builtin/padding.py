"""Changes what lies under the padding mask, and watches the rest of the output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mlflow_doctor.collect.torch import tokens
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import PaddingInfluence
from mlflow_doctor.dry_run.experiments import leaks
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.language import changed_lookups
from mlflow_doctor.dry_run.experiments.replay import Changes, Replay, difference


class ChangePadding(Experiment):
    measures = (PaddingInfluence,)

    def run(self, replay: Replay) -> Iterator[PaddingInfluence]:
        for padding, changes in _padded(replay):
            if leak := leaks.measure(replay, changes, _real_positions(padding, replay.baseline.output.shape)):
                when_cut = _difference_when_cut(replay, padding) if leak.module else None
                yield PaddingInfluence(float(padding.float().mean()), leak, when_cut)
                return
        raise NotChecked("the first batch has no padding with a mask")


def _padded(replay: Replay) -> Iterator[tuple[Any, Changes]]:
    """Each padding, with a row for each sequence, and a change of what lies under it."""
    lookups = [each for each in replay.baseline.lookups if each.ids.dim() == 2]
    lookups = [each for each in lookups if tokens.are_tokens(each.ids.cpu().numpy())]
    features = [each for each in replay.inputs if each.value.is_floating_point() and each.value.dim() == 3]
    for padding in _paddings(replay):
        for where in (padding, padding.T):
            for lookup in lookups:
                if _is_filler(lookup.ids, where):
                    yield padding, changed_lookups(replay, lookup, where)
            for given in features:
                if _is_filler(given.value, where):
                    noise = torch.randn_like(given.value) * given.value.std()
                    yield padding, {given: torch.where(where[..., None].to(noise.device), noise, given.value)}


def _paddings(replay: Replay) -> Iterator[Any]:
    """A mask is given to the model, or made by it from the ids. Either of its values may stand for padding."""
    ids = [each.ids for each in replay.baseline.lookups]
    made = [mask for source, mask in replay.baseline.comparisons if any(_is_same(source, each) for each in ids)]
    for mask in [*(each.value.squeeze() for each in replay.inputs if each.value.layout == torch.strided), *made]:
        if mask.dim() == 2 and len(values := mask.unique()) == 2 and (values == 0).any():
            for padding in (each.cpu() for where in (mask == 0, mask != 0) for each in (where, where.T)):
                steps = padding.int().diff(dim=1)
                if ((steps >= 0).all() or (steps <= 0).all()) and not padding.all(1).any():
                    yield padding


def _is_same(first: Any, second: Any) -> bool:
    return second.dim() == 2 and any(torch.equal(first.to(second), each) for each in (second, second.T))


def _is_filler(values: Any, where: Any) -> bool:
    """Padding is one value throughout, unlike the second sentence of a pair."""
    return values.shape[:2] == where.shape and len(values[where.to(values.device)].unique()) == 1


def _real_positions(padding: Any, output_shape: Sequence[int]) -> leaks.Watch:
    by_position, rows = leaks.by_position(~padding), torch.ones(len(padding), dtype=torch.bool)

    def watch(shape: Sequence[int]) -> list[Any]:
        if (masks := by_position(shape)) or shape[0] != len(rows):
            return masks
        if len(shape) <= 2:  # The positions have been pooled.
            return [rows]
        # Of a sequence of another length, such as a decoder's, only the first position is sure to be real.
        is_known = shape == output_shape and not padding[:, 0].any()
        return [rows[:, None] & (torch.arange(shape[1]) == 0)] * is_known

    return watch


def _difference_when_cut(replay: Replay, padding: Any) -> float | None:
    """A model may count on the padding being zeros, as a sum of embeddings does. Then a cut changes nothing."""
    row = int(padding.sum(1).argmax())
    real, before = ~padding[row], replay.baseline.output[row]
    cut = {each: each.value[:, real] for each in replay.inputs if each.value.shape[:2] == padding.shape}
    try:
        after = replay.run(cut, with_loss=False).output[row]
        return difference(before if before.shape == after.shape else before[real], after) if cut else None
    except (RuntimeError, IndexError, ValueError):  # The model takes only one length.
        return None
