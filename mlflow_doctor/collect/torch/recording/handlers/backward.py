"""Counts backward passes, reads their losses, and walks the graphs of some."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from mlflow_doctor.collect.loop.location import framework
from mlflow_doctor.collect.loop.sampler import OPENING_STEPS
from mlflow_doctor.collect.loop.values import is_a, items
from mlflow_doctor.collect.torch import events, tensors
from mlflow_doctor.collect.torch.compat import count_function_modes, is_capturing, is_in_backward, unnoticed
from mlflow_doctor.collect.torch.graph import Graph
from mlflow_doctor.collect.torch.recording.handlers.saved_state import SavedStateCalls
from mlflow_doctor.collect.torch.recording.loop import RecordedLoop
from mlflow_doctor.collect.torch.records.batches import Batch
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.time import BACKWARD, FORWARD, OPTIMIZER, OTHER
from mlflow_doctor.core.signals import ignoring, reraise_if_from_signal

_WALKED_WITHOUT_STEPS = 10
_LONG_OVERDUE = 16
_ORDINARY_RISE = 5
"""A loss under this many times the last one that was announced can wait to be announced with the next."""
_MOST_PUT_OFF = 64


class BackwardCalls:
    """Handles `torch.autograd.backward`."""

    def __init__(self, loop: RecordedLoop, saved_state: SavedStateCalls) -> None:
        self._loop = loop
        self._saved_state = saved_state
        self._graph: Graph | None = None
        """That of the backward which is starting, if it has been walked."""
        self._ordinary_losses: deque[tuple[float, int, list[Batch]]] = deque()
        """Those that observers have not been told of yet, each with its step and its batches."""
        self._announced_size = 0.0

    def before_backward(self, /, tensors: object = None, *args: object, **kwargs: object) -> None:
        loop = self._loop
        if is_in_backward():  # A reentrant checkpoint calls backward inside backward.
            return
        loop.timer.mark(FORWARD, BACKWARD)
        if loop.forward_tracer.is_wanted:
            loop.forward_tracer.stop()
        loop.count_backward()
        loop.is_fetching = False
        loop.is_evaluating = False
        if not self.put_off(tensors):
            self.examine(tensors)

    def after_backward(self, /, *args: object, **kwargs: object) -> None:
        loop = self._loop
        if is_in_backward():
            return
        if loop.is_in_step:
            loop.timer.mark(BACKWARD, OPTIMIZER)
        else:
            loop.timer.mark(BACKWARD, OTHER)
        if loop.dispatcher.wants(events.BackwardFinished):
            loop.emit(events.BackwardFinished())
        if not loop.step and loop.backwards < OPENING_STEPS:  # There may be no torch optimizer.
            loop.trace_forward()

    def announce_ordinary_losses(self) -> None:
        while self._ordinary_losses:
            self._loop.emit(events.LossRead(*self._ordinary_losses.popleft()))

    def put_off(self, loss: Tensor) -> bool:
        """Keep the loss to be announced later, if nothing else is to be done at this backward. Return whether so."""
        loop = self._loop
        if loop.ranks.due or loop.backwards_in_step > loop.longest_step or self._saved_state.loads:
            return False
        if type(loss) is not Tensor or count_function_modes() or loss.ndim or not tensors.is_at_hand(loss):
            return False
        if len(self._ordinary_losses) >= _MOST_PUT_OFF or loop.dispatcher.wants(events.BackwardStarted):
            return False
        value = loss.tolist()
        if not 0 < abs(value) < _ORDINARY_RISE * self._announced_size:
            return False
        self._ordinary_losses.append((value, loop.step, loop.loaders.in_use))
        loop.was_zeroed = False
        return True

    def examine(self, tensors: object) -> None:
        """Raise the events of a backward that has been counted."""
        try:
            if not is_capturing():
                unnoticed(self._start, _listed(tensors))
            elif self._loop.is_sampled:
                self._loop.emit(events.SamplingInterrupted())
        finally:
            self._release_graph()
        self._loop.was_zeroed = False

    def _start(self, losses: list[object]) -> None:
        loop = self._loop
        event = events.BackwardStarted(None, graph=partial(self._walk, losses))
        if len(losses) == 1:
            event.loss = losses[0]
        if loop.backwards == 1:
            loop.framework = framework()
        loop.forward_lines.note_backward()
        self._saved_state.state_loaded()
        self.announce_ordinary_losses()
        loop.late_reads.deliver(may_wait=loop.is_sampled)
        self._read_loss(event.loss)

        heard = loop.dispatcher.emit_frequent(event)
        is_overdue = self._is_step_overdue()
        is_walked = is_overdue or (loop.is_sampled and loop.backwards_in_step <= events.WALKED_A_STEP)
        if is_walked or loop.ranks.due:
            event.graph()  # The walk meets the models, which the listeners of sampled steps expect to be known.
        if loop.is_sampled and loop.backwards_in_step <= events.SAMPLED_A_STEP:
            loop.dispatcher.emit_sampled(event, heard)
        if is_walked:
            self._announce_graph(event.graph(), event.loss)
        if is_overdue and loop.backwards_in_step >= _LONG_OVERDUE:
            loop.request_check()
        if loop.ranks.due:
            loop.ranks.publish(loop.step, event.graph)

    def _is_step_overdue(self) -> bool:
        """Return whether the step is far longer than any before. That is said ever more rarely as it goes on."""
        count = self._loop.backwards_in_step
        if count <= 2 * self._loop.longest_step or self._loop.on_standby:
            return False
        return count <= _WALKED_WITHOUT_STEPS or count.bit_count() <= 2

    def _read_loss(self, loss: Tensor) -> None:
        loop = self._loop
        if is_a(loss, Tensor) and loss.numel() == 1:
            loop.reads_loss_late = not tensors.is_at_hand(loss)
            loop.late_reads.read(loss, partial(self._announce_loss, loop.step, loop.batches))

    def _announce_loss(self, step: int, batches: list[Batch], value: Any) -> None:
        while type(value) is list:
            value = value[0]
        self._announced_size = abs(value)
        self._loop.emit(events.LossRead(value, step, batches))

    def _announce_graph(self, graph: Graph, loss: Tensor | None) -> None:
        if self._loop.batch_size is None:
            with ignoring(Exception):  # An observer that reads the same tensors will say why that fails.
                # A loader's count comes first, as the targets of a language model have a row for each token.
                counts = [len(batch.indices or ()) for batch in self._loop.loaders.in_use]
                sizes = [count for count in counts if count > 1]
                sizes += [len(tensor) for tensor in (*graph.targets(), *graph.inputs()) if tensor.dim()]
                self._loop.batch_size = next(iter(sizes), None)
        with np.errstate(all="ignore"):
            self._loop.emit(events.GraphWalked(graph, loss))

    def _walk(self, losses: list[object]) -> Graph:
        """Walk the graph, once, and meet the models and optimizers of the parameters that it reaches."""
        if self._graph is not None:
            return self._graph
        try:
            self._graph = Graph(losses)
        except Exception as error:
            reraise_if_from_signal()
            self._loop.unobserved["graph"] = f"the probe could not read the graph: {describe(error)}"
            self._graph = Graph([])
            self._graph.is_partial = True
        self._meet_parameters(self._graph)
        return self._graph

    def _meet_parameters(self, graph: Graph) -> None:
        loop = self._loop
        loop.finder.meet([tensor for tensor, _ in graph.parameters()], at_step=False)
        reached = []
        for tensor, order in graph.parameters():
            parameter = loop.parameter(tensor)
            if parameter is not None:
                parameter.used_at = order + 1
                reached.append(parameter)
        loop.optimizer_records.find_idle(reached, loop.backwards)
        if graph.is_compiled or loop.inside_compiled or any(model.is_compiled for model in loop.finder.models):
            loop.saw_compiled = True

    def _release_graph(self) -> None:
        if self._graph is not None:
            self._graph.release()
            self._graph = None


def _listed(tensors: object) -> list[object]:
    if is_a(tensors, Tensor):
        return [tensors]
    return items(tensors) or []
