"""Replaces one sample of the batch, and watches the outputs of the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import Leak, SampleInfluence
from mlflow_doctor.dry_run.experiments import leaks
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.language import find_next_tokens
from mlflow_doctor.dry_run.experiments.layouts import by_row
from mlflow_doctor.dry_run.experiments.passes import NOTICEABLE
from mlflow_doctor.dry_run.experiments.recording import Input
from mlflow_doctor.dry_run.experiments.replay import Refused, Replay

_MOST_INPUTS = 3
_VALUES_FOR_VARIETY = 100_000


class ChangeOneSample(Experiment):
    """Measures how much a sample's output depends on the others in its batch."""

    measures = (SampleInfluence,)

    def run(self, replay: Replay) -> Iterator[SampleInfluence]:
        influences = [_influence(replay, given) for given in _data_inputs(replay)]
        found = [each for each in influences if each is not None]
        if not found:
            raise NotChecked("no input and output with a row for each of several samples was found")
        yield from found


def _influence(replay: Replay, given: Input) -> SampleInfluence | None:
    tried = {dimension: _leak(replay, given, dimension) for dimension in _dimensions(replay, given)}
    found = {dimension: leak for dimension, leak in tried.items() if leak}
    if not found:
        return None
    # Where either dimension may hold the samples, the model gets the benefit of the doubt.
    dimension = min(found, key=lambda each: (bool(found[each].gradient), found[each].difference > NOTICEABLE, each))
    leak = found[dimension]
    if leak.difference > NOTICEABLE and not replay.steps.batch_size:
        _require_separate_rows(replay, given.value.shape[dimension], dimension)
        _require_no_rollout(replay, given, dimension)

    losses_with_head = sum(replay.models[-1] in each.modules for each in replay.steps.recordings)
    return SampleInfluence(
        input=given.name,
        shape=list(given.value.shape),
        dimension=dimension,
        leak=leak,
        is_adversary=losses_with_head > 1,
    )


def _data_inputs(replay: Replay) -> list[Input]:
    """Return the inputs with the most distinct values. Masks, lengths and class labels have few, or one dimension."""
    dense = [each for each in replay.inputs if each.value.layout == torch.strided and each.value.dim()]
    dense = [each for each in dense if not each.value.is_complex()]
    variety = {each: len(each.value.flatten()[:_VALUES_FOR_VARIETY].unique()) for each in dense}
    data = [each for each in dense if each.value.dim() > 1 and variety[each] > 2] or dense[:1]
    data = [each for each in data if _dimensions(replay, each)]
    return sorted(data, key=variety.__getitem__, reverse=True)[:_MOST_INPUTS]


def _dimensions(replay: Replay, given: Input) -> list[int]:
    """Return the dimensions of the input that may hold the samples."""
    shape = given.value.shape
    may_be_tokens = len(shape) == 2 and not given.value.is_floating_point()
    texts = find_next_tokens(replay) if may_be_tokens else []
    for text in texts:
        rows = text.as_rows(text.lookup.ids)
        for dimension in (0, 1):
            if torch.equal(given.value.movedim(dimension, 0).to(rows), rows):
                return [dimension]

    batch_size = replay.steps.batch_size
    if batch_size:
        found = [dimension for dimension, size in enumerate(shape[:2]) if size == batch_size]
        # Features or channels may happen to be as many as the samples, where each sample has several rows.
        if found == [1] and not _holds_sequences(given):
            return [0, 1]
        has_several_views = not found and shape[0] % batch_size == 0 and len(shape) > 3
        return [0] if has_several_views else found

    has_one_among_few = len(shape) <= 3 and 1 in shape[:2] and given.value.numel() > shape[0]
    if shape[0] == 1 or has_one_among_few:  # It may be a single sequence.
        return []
    return list(range(min(2, len(shape))))


def _holds_sequences(given: Input) -> bool:
    """Return whether the input has the shape of a batch of sequences, of vectors or of token ids."""
    if given.value.is_floating_point():
        return given.value.dim() == 3
    return given.value.dim() == 2


def _leak(replay: Replay, given: Input, dimension: int, changed_rows: Sequence[int] = (0, -1)) -> Leak | None:
    rows = given.value.movedim(dimension, 0)
    found: list[Leak] = []
    for row in (each % len(rows) for each in changed_rows):
        other = next((each for each in rows if not torch.equal(each, rows[row])), None)
        if other is None:
            return None
        changed = given.value.clone()
        changed.movedim(dimension, 0)[row] = other
        try:
            leak = leaks.measure(replay, {given: changed}, by_row(torch.arange(len(rows)) != row))
        except Refused:  # One field of another sample may not fit the rest of this one.
            continue
        if leak is None:
            continue
        # An input that changes no output at all could not have shown a leak.
        if found or leak.difference > NOTICEABLE or leaks.changes_output(replay, {given: changed}):
            found.append(leak)
    if not found:
        return None
    return replace(leaks.worst(found), share=min(leak.share for leak in found))


def _require_separate_rows(replay: Replay, count: int, dimension: int) -> None:
    """Raise unless half of the rows give less output. Nodes and neighbours are rows too, and do not."""
    batched = [each for each in replay.inputs if each.value.shape[dimension : dimension + 1] == (count,)]
    try:
        half = replay.run({each: each.value.narrow(dimension, 0, count // 2) for each in batched}, with_loss=False)
    except Refused as error:
        raise NotChecked("the model cannot run on half of the rows, so they may be the nodes of a graph") from error
    if half.output is None or half.output.numel() >= replay.baseline.output.numel():
        raise NotChecked("half of the rows give as much output as all, so they may be the parts of one sample")


def _require_no_rollout(replay: Replay, given: Input, dimension: int) -> None:
    """Raise if the rows may be moments in time, as they are for a recurrent policy. Each then moves only later ones."""
    if _holds_sequences(given):  # Time has a dimension of its own.
        return
    from_the_last = _leak(replay, given, dimension, changed_rows=[-1])
    if from_the_last is None or from_the_last.difference <= NOTICEABLE:
        raise NotChecked("each row moves only later ones, so they may be the steps of one episode")
