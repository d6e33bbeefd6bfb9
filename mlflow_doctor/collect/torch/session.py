"""One run's view of the process. It keeps our failures from the user's code, and other threads' loops from the run."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from mlflow_doctor.collect.loop.observer import LoopObserver
from mlflow_doctor.collect.torch.function_trace import FunctionTracer
from mlflow_doctor.collect.torch.router import ROUTER
from mlflow_doctor.core.collector import RunContext
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.measurement import Missing
from mlflow_doctor.core.evidence.store import Encoded, Gathered, encoded
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.core.threads import import_aside

if TYPE_CHECKING:
    from mlflow_doctor.collect.torch.recorder import Recorder

MakeObservers = Callable[[RunContext], Iterable[LoopObserver]]
OnFailure = Callable[[str, BaseException], None]

_MOST_FAILURES = 3
"""Of the recorder itself. An observer that fails is switched off alone."""
_MOST_BYTES = 180_000
_FEW_FACTS = 100


class LoopSession:
    def __init__(
        self, context: RunContext, make_observers: MakeObservers, on_failure: OnFailure, on_standby: bool = False
    ) -> None:
        self.opener = threading.get_ident()
        self.failure: str | None = None
        self.recorder: Recorder | None = None
        self._lock = threading.RLock()
        self._tracer = FunctionTracer(context.config.trace, self._lock)
        self._context, self._on_standby = context, on_standby
        self._make_observers, self._on_failure = make_observers, on_failure
        self._trainer: threading.Thread | None = None
        self._trainer_id: int | None = None
        self._is_busy = False
        self._failures = 0

    def begin(self) -> None:
        self.opener, self._trainer, self._trainer_id = threading.get_ident(), None, None
        self._tracer.attach(may_import=True)
        if self.recorder is not None:
            self.receive("reopen", ())

    def end(self) -> None:
        self._tracer.detach()
        if self.recorder is not None:
            self._trainer = None  # A run may be ended from any thread.
            self.receive("finish", ())

    def receive(self, call: str, details: tuple[Any, ...], inside_compiled: bool = False) -> None:
        """Call the recorder's method of that name. Only what a signal handler raises gets out of here."""
        if self._trainer_id != threading.get_ident():
            if self._trainer is not None and self._trainer.is_alive():
                return
            if call == "before_backward":
                self._trainer, self._trainer_id = threading.current_thread(), threading.get_ident()
        with self._lock:
            if self._is_busy or self.failure is not None:
                return
            try:
                self._is_busy = True
                (self.recorder or self._new_recorder()).receive(call, details, inside_compiled)
            except BaseException as error:
                if self.recorder is not None:  # After Ctrl-C or an alarm, the user may well train on.
                    self.recorder.missed_calls = True
                reraise_if_from_signal()
                if not isinstance(error, Exception):
                    raise
                self._note_failure(call, error)
            finally:
                self._is_busy = False

    def _new_recorder(self) -> Recorder:
        import_aside("mlflow_doctor.collect.torch.recorder", "mlflow_doctor.collect.torch.observers")
        from mlflow_doctor.collect.torch.loop import TorchLoop
        from mlflow_doctor.collect.torch.recorder import Recorder

        loop = TorchLoop(self._context.request_check, self._lock, self._on_failure, self._on_standby)
        loop.dispatcher.add(
            [*([self._tracer] if self._context.config.trace else []), *self._make_observers(self._context)]
        )
        self.recorder = Recorder(loop)
        return self.recorder

    def _note_failure(self, call: str, error: Exception) -> None:
        self._failures += 1
        ROUTER.hear_all()
        if self.recorder is None or self._failures >= _MOST_FAILURES:
            self.failure = f"the probe failed: {describe(error)}"
            self._on_failure("the probe", error)
            if self.recorder is not None:  # It will not be told when the run ends.
                self.recorder.loop.timing.stop()
                self.recorder.loop.forward_tracer.stop()
        else:
            self.recorder.loop.unobserved[LoopCounts.kind] = f"{call} failed: {describe(error)}"

    def evidence(self, wait: bool) -> list[Gathered]:
        """Return the loop's counts, what its observers measured and what they could not see."""
        recorder = self.recorder
        if recorder is not None and wait:
            recorder.loop.ranks.wait()
        with self._lock:
            if recorder is not None:
                recorder.loop.catch_up()
            if recorder is not None and recorder.loop.has_training:
                counts = recorder.loop.counts()
                measured = recorder.loop.dispatcher.measurements()
                unobserved = recorder.loop.all_unobserved()
            elif self._tracer.calls:
                counts = LoopCounts()
                measured = [encoded(each) for each in self._tracer.measurements()]
                unobserved = {}
            else:
                return []
            unobserved = {**ROUTER.unobserved, **unobserved, **self._tracer.problems}
        return [counts, *_shortened(measured), *(Missing(what, reason) for what, reason in unobserved.items())]


def _shortened(measured: list[Encoded]) -> list[Gathered]:
    """Only very long or very many names get near the limit. Facts about named things are then dropped first."""
    facts = [each for each in measured if each.kind == Fact.kind]
    others = [each for each in measured if each.kind != Fact.kind]
    count = len(facts)
    while len(facts) > _FEW_FACTS and len(json.dumps([facts, others])) > _MOST_BYTES:
        facts.sort(key=lambda fact: len(fact.fields["subject"]))
        del facts[len(facts) * 3 // 4 :]
    if len(facts) < count:
        return [*facts, *others, Missing("some facts", "there were too many to keep them all")]
    return [*facts, *others]
