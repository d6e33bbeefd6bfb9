"""Replaces one sample of the batch, and watches the outputs of the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import Leak, SampleInfluence
from mlflow_doctor.dry_run.experiments import leaks
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.language import find_next_tokens
from mlflow_doctor.dry_run.experiments.recording import Input
from mlflow_doctor.dry_run.experiments.replay import Replay

_MOST_INPUTS = 3


class ChangeOneSample(Experiment):
    measures = (SampleInfluence,)

    def run(self, replay: Replay) -> Iterator[SampleInfluence]:
        found = []
        for given in _data_inputs(replay):
            tried = {each: leak for each in _dimensions(replay, given) if (leak := _leak(replay, given, each))}
            if tried:
                # Where either dimension may hold the samples, the model gets the benefit of the doubt.
                dimension = min(tried, key=lambda each: (tried[each].gradient, tried[each].difference))
                if tried[dimension].module and not replay.training.batch_size:
                    _require_separate_rows(replay, given.value.shape[dimension], dimension)
                found.append(SampleInfluence(given.name, list(given.value.shape), dimension, tried[dimension]))
        if not found:
            raise NotChecked("no input and output with a row for each of several samples was found")
        yield from found


def _data_inputs(replay: Replay) -> list[Input]:
    """Those with the most distinct values. Masks, lengths and class labels have few, or one dimension."""
    dense = [each for each in replay.inputs if each.value.layout == torch.strided and each.value.dim()]
    variety = {each: len(each.value.flatten()[:100_000].unique()) for each in dense}
    data = [each for each in dense if each.value.dim() > 1 and variety[each] > 2] or dense[:1]
    return sorted(data, key=variety.__getitem__, reverse=True)[:_MOST_INPUTS]


def _dimensions(replay: Replay, given: Input) -> list[int]:
    """Those that may hold the samples."""
    shape, batch_size = given.value.shape, replay.training.batch_size
    if not given.value.is_floating_point() and (text := find_next_tokens(replay)):
        rows = text.lookup.ids.T if text.is_sequence_first else text.lookup.ids
        for dimension in range(2 * (len(shape) == 2)):
            if torch.equal(given.value.movedim(dimension, 0).to(rows), rows):
                return [dimension]
    if batch_size:
        found = [dimension for dimension, size in enumerate(shape[:2]) if size == batch_size]
        # Features or channels may happen to be as many as the samples, where each sample has several rows.
        is_sequence = len(shape) == (3 if given.value.is_floating_point() else 2)
        return [0, 1] if found == [1] and not is_sequence else found
    may_be_one_sequence = shape[0] == 1 or (len(shape) <= 3 and 1 in shape[:2] and given.value.numel() > shape[0])
    return [] if may_be_one_sequence else list(range(min(2, len(shape))))


def _leak(replay: Replay, given: Input, dimension: int) -> Leak | None:
    rows, found = given.value.movedim(dimension, 0), list[Leak]()
    for row in (0, len(rows) - 1):
        other = next((each for each in rows if not torch.equal(each, rows[row])), None)
        if other is None:
            return None
        changed = given.value.clone()
        changed.movedim(dimension, 0)[row] = other
        leak = leaks.measure(replay, {given: changed}, _other_rows(len(rows), row))
        if leak and (found or leak.module or leaks.changes_output(replay, {given: changed})):
            found.append(leak)
    return replace(leaks.worst(found), share=min(leak.share for leak in found)) if found else None


def _other_rows(count: int, row: int) -> leaks.Watch:
    others = torch.arange(count) != row

    def watch(shape: Sequence[int]) -> list[Any]:
        masks = [others[None]] if shape[1:2] == (count,) else []
        if tuple(shape[:2]) == (count, count):  # It may be a matrix of pairs.
            masks.append(others[:, None] & others)
        if shape[0] % count == 0:  # Each sample may have several rows.
            masks += [others.repeat_interleave(shape[0] // count), others.repeat(shape[0] // count)]
        return masks

    return watch


def _require_separate_rows(replay: Replay, count: int, dimension: int) -> None:
    """The nodes of a graph are rows too, but its edges do not let the model run on some of them."""
    batched = [each for each in replay.inputs if each.value.shape[dimension : dimension + 1] == (count,)]
    try:
        replay.run({each: each.value.narrow(dimension, 0, count // 2) for each in batched}, with_loss=False)
    except (RuntimeError, IndexError, ValueError) as error:
        raise NotChecked("the model cannot run on half of the rows, so they may be the nodes of a graph") from error
