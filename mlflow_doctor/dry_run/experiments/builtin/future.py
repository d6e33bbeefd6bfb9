"""Changes later tokens, or an earlier document, and watches the outputs that must not see them."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import FutureInfluence, Leak
from mlflow_doctor.dry_run.experiments import leaks
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.language import NextTokens, changed_lookups, find_next_tokens
from mlflow_doctor.dry_run.experiments.layouts import by_position
from mlflow_doctor.dry_run.experiments.passes import NOTICEABLE
from mlflow_doctor.dry_run.experiments.replay import Replay


class ChangeLaterTokens(Experiment):
    """Measures how much a language model's predictions depend on what they should not see."""

    measures = (FutureInfluence,)

    def run(self, replay: Replay) -> Iterator[FutureInfluence]:
        text = _given_to_decoder(replay)
        found = []
        for is_later in _later_parts(text):
            leak = _measure(replay, text, is_later)
            if leak:
                found.append(leak)
        if not found:
            raise NotChecked("the model has no output for each position")
        yield FutureInfluence(leaks.worst(found), _across_documents(replay, text))


def _given_to_decoder(replay: Replay) -> NextTokens:
    """Return the decoder's ids. An autoencoder's encoder is given nearly the same ones, and may read them all."""
    texts = find_next_tokens(replay)
    if not texts:
        raise NotChecked("the labels are not the next tokens of the input")
    if len(texts) == 1:
        return texts[0]
    return next((text for text in texts if _is_read_in_order(replay, text)), texts[0])


def _is_read_in_order(replay: Replay, text: NextTokens) -> bool:
    """Return whether earlier tokens move later outputs, and later tokens move no earlier one."""

    def moves_the_rest(where: Tensor) -> bool:
        leak = _measure(replay, text, where)
        return leak is not None and leak.difference > NOTICEABLE

    return all(moves_the_rest(~is_later) and not moves_the_rest(is_later) for is_later in _later_parts(text))


def _later_parts(text: NextTokens) -> Iterator[Tensor]:
    """Yield the positions that come after a cut.

    A prefix may be read in both directions, so the cut comes among the labels. It is at one position in all the rows,
    so that a model which mixes its samples does not seem to read the future too.
    """
    positions = text.scored.nonzero()[:, 1].sort().values
    middle = int(positions[len(positions) // 2])
    for cut in (middle, max(middle - 1, 0)):  # Pooling over pairs of positions leaks across only one of these.
        yield (torch.arange(text.scored.shape[1]) > cut).expand(text.scored.shape)


def _measure(replay: Replay, text: NextTokens, where: Tensor, training: bool = False) -> Leak | None:
    changes = changed_lookups(replay, text.lookup, text.as_rows(where))
    return leaks.measure(replay, changes, by_position(text.scored & ~where), training)


def _across_documents(replay: Replay, text: NextTokens) -> Leak | None:
    """Measure how much the later documents of a packed row depend on its first.

    Documents that are merely joined by an end token are meant to see each other, so position ids must mark them.
    """
    for given in replay.inputs:
        if given.value.shape != text.lookup.ids.shape or given.value.is_floating_point():
            continue
        if torch.equal(given.value.to(text.lookup.ids), text.lookup.ids):  # The tokens themselves may count up.
            continue
        is_first = _first_documents(text.as_rows(given.value).cpu().long())
        if is_first is None:
            continue
        # Hugging Face's models keep documents apart only without a cache, which some use only in eval mode.
        in_training = _measure(replay, text, is_first, training=True)
        if in_training and in_training.difference > NOTICEABLE:
            return _measure(replay, text, is_first)
        return in_training
    return None


def _first_documents(positions: Tensor) -> Tensor | None:
    """Return where the first document of each packed row is, if these are position ids that start again."""
    counts_up = positions.diff(dim=1) == 1
    starts = (positions[:, 1:-1] == 0) & (positions[:, :-2] > 1) & counts_up[:, 1:]
    if counts_up.float().mean() <= 0.5 or not starts.any():
        return None
    return (torch.nn.functional.pad(starts, (1, 1)).cumsum(1) == 0) & starts.any(1, keepdim=True)
