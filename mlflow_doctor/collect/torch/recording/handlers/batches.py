"""Follows DataLoaders as they start their passes and give their batches."""

from __future__ import annotations

from mlflow_doctor.collect.torch import compat, events
from mlflow_doctor.collect.torch.compat import LoaderIterator
from mlflow_doctor.collect.torch.recording.handlers.evaluation import EvaluationCalls
from mlflow_doctor.collect.torch.recording.loop import RecordedLoop
from mlflow_doctor.collect.torch.recording.timing import Timing
from mlflow_doctor.core.evidence.time import DATA, EVALUATION


class BatchCalls:
    """Handles the calls of DataLoaders and their iterators."""

    def __init__(self, loop: RecordedLoop, timing: Timing, evaluation: EvaluationCalls) -> None:
        self._loop = loop
        self._timing = timing
        self._evaluation = evaluation

    def before_pass(self, *args: object) -> None:
        if self._loop.is_grad_enabled:
            self._loop.timer.begin(DATA)
        else:
            self._loop.timer.begin(EVALUATION)

    def after_pass(self, iterator: object, loader: object = None, *args: object) -> None:
        self._loop.loaders.note_start(iterator, self._loop.creation_line(loader))
        self._timing.note_pass()

    def indices_drawn(self, indices: object, iterator: LoaderIterator) -> None:
        self._loop.loaders.note_indices(iterator, indices)

    def before_batch(self, iterator: LoaderIterator) -> None:
        loop = self._loop
        loop.timer.begin(DATA)
        loop.is_fetching = True
        if loop.forward_tracer.is_wanted:
            loop.forward_tracer.leave_for_batch()
        # Making an iterator draws a seed, which would pass for dropout, so the stretch before that has no end.
        if loop.is_evaluating and compat.batches_returned(iterator) > 0:
            self._evaluation.end()
        loop.is_evaluating = False
        if loop.dispatcher.wants(events.BatchRequested):
            loop.emit(events.BatchRequested())

    def no_batch(self, error: type[BaseException], iterator: LoaderIterator) -> None:
        loop = self._loop
        loop.is_fetching = False
        self._timing.end_fetch(for_training=loop.is_grad_enabled, is_first=False)
        if error is StopIteration:
            loop.loaders.note_end(iterator)
        if not loop.is_grad_enabled:
            self._evaluation.begin(held_out=False)

    def after_batch(self, data: object, iterator: LoaderIterator) -> None:
        loop = self._loop
        loop.is_fetching = False
        source, batch = loop.loaders.note_batch(iterator, data, with_gradients=loop.is_grad_enabled)
        is_wanted = loop.dispatcher.wants(events.BatchFetched) or loop.ranks.due
        if is_wanted and not compat.is_capturing():
            event = events.BatchFetched(data, batch.indices, self._is_for_training(), batch, source)
            compat.unnoticed(self._announce, event)

        is_first = source.taken == 1
        if loop.loaders.is_held_out(source):
            self._timing.end_fetch(self._is_for_training(), is_first)
            self._evaluation.begin(held_out=True)
        else:
            self._timing.end_fetch(loop.is_grad_enabled, is_first)
            if not loop.is_grad_enabled:
                self._evaluation.begin(held_out=False)

    def _announce(self, event: events.BatchFetched) -> None:
        loop = self._loop
        # Of the many batches of a long step or an evaluation, only the first few count as sampled.
        is_early = len(event.source.pending) <= events.WALKED_A_STEP and loop.backwards_in_step < events.SAMPLED_A_STEP
        if loop.is_grad_enabled and ((is_early and loop.is_sampled) or loop.ranks.due):
            event.record.take_checksums()
        if is_early:
            loop.emit(event)
        else:
            loop.dispatcher.emit_frequent(event)

    def _is_for_training(self) -> bool:
        if not self._loop.is_grad_enabled:
            return False
        models = self._loop.trained_models()
        return not models or any(model.is_training() for model in models)
