"""Changes what lies under the padding mask, and watches the rest of the output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mlflow_doctor.collect.torch import tokens
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import PaddingInfluence
from mlflow_doctor.dry_run.experiments import leaks
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.language import changed_lookups
from mlflow_doctor.dry_run.experiments.layouts import Watch, along, by_position
from mlflow_doctor.dry_run.experiments.passes import NOTICEABLE, Changes, difference
from mlflow_doctor.dry_run.experiments.replay import Refused, Replay

_CONVOLUTIONS = ("conv1d", "conv2d")
"""One that changes the length has windows that hold both real positions and padding."""


class ChangePadding(Experiment):
    """Measures how much the real outputs depend on the padding."""

    measures = (PaddingInfluence,)

    def run(self, replay: Replay) -> Iterator[PaddingInfluence]:
        for padding, changes in _padded(replay):
            watch = _real_positions(padding, replay.baseline.output.shape)
            leak = leaks.measure(replay, changes, watch, merging=_CONVOLUTIONS)
            if leak is None:
                continue
            found = PaddingInfluence(float(padding.float().mean()), leak)
            if leak.difference > NOTICEABLE or _is_safe_to_cut(replay, padding):
                found.difference_when_cut = _difference_when_cut(replay, padding)
            yield found
            return
        raise NotChecked("the batch has no padded sequences with a mask")


def _padded(replay: Replay) -> Iterator[tuple[Tensor, Changes]]:
    """Yield each padding, with a row for each sequence, and a change of what lies under it."""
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


def _paddings(replay: Replay) -> Iterator[Tensor]:
    """Yield each possible padding: either value of a mask that the model is given, or makes from the ids."""
    ids = [each.ids for each in replay.baseline.lookups]
    given = [each.value.squeeze() for each in replay.inputs if each.value.layout == torch.strided]
    made = [mask for source, mask in replay.baseline.comparisons if any(_is_same(source, each) for each in ids)]
    for mask in filter(_is_mask, [*given, *made]):
        is_zero = (mask == 0).cpu()
        yield from filter(_is_at_one_end, (is_zero, is_zero.T, ~is_zero, ~is_zero.T))


def _is_mask(values: Tensor) -> bool:
    return values.dim() == 2 and len(values.unique()) == 2 and bool((values == 0).any())


def _is_at_one_end(padding: Tensor) -> bool:
    steps = padding.int().diff(dim=1)
    return bool(((steps >= 0).all() or (steps <= 0).all()) and not padding.all(1).any())


def _is_same(first: Tensor, second: Tensor) -> bool:
    return second.dim() == 2 and any(torch.equal(first.to(second), each) for each in (second, second.T))


def _is_filler(values: Tensor, where: Tensor) -> bool:
    """Whether those places hold one value throughout, as padding does and the second sentence of a pair does not."""
    return values.shape[:2] == where.shape and len(values[where.to(values.device)].unique()) == 1


def _real_positions(padding: Tensor, output_shape: Sequence[int]) -> Watch:
    at_real_positions = by_position(~padding)
    all_rows = torch.ones(len(padding), dtype=torch.bool)

    def watch(shape: Sequence[int]) -> list[Tensor]:
        masks = at_real_positions(shape)
        if masks or shape[0] != len(padding):
            return masks
        if len(shape) <= 2:  # The positions have been pooled.
            return [along(all_rows, [0], shape)]
        if shape == output_shape and not padding[:, 0].any():
            # Of a sequence of another length, such as a decoder's, only the first position is sure to be real.
            return [along(torch.arange(shape[1]) == 0, [1], shape)]
        return []

    return watch


def _is_safe_to_cut(replay: Replay, padding: Tensor) -> bool:
    """Return whether a cut leaves each real token in its position, and no other input that points past the end."""
    return not padding[:, 0].any() and all(each.value.shape[:2] == padding.shape for each in replay.inputs)


def _difference_when_cut(replay: Replay, padding: Tensor) -> float | None:
    """Return how much the output of the most padded row changes when its padding is cut off.

    A model may count on the padding being zeros, as a sum of embeddings does. Then a cut changes nothing.
    Another may ignore what the padding holds, and still pool over its positions. Then only a cut shows that.
    """
    row = int(padding.sum(1).argmax())
    real = ~padding[row]
    cut = {each: each.value[:, real] for each in replay.inputs if each.value.shape[:2] == padding.shape}
    if not cut:
        return None
    try:
        before = replay.baseline.output[row]
        after = replay.run(cut, with_loss=False).output[row]
        if before.shape != after.shape:
            before = before[real]
    except (Refused, IndexError):  # The model takes only one length.
        return None
    return difference(before, after)
