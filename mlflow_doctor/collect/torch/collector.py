"""The probe, as a run's collector."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from mlflow_doctor.collect.torch.function_trace import FunctionTracer
from mlflow_doctor.collect.torch.observer import LoopObserver
from mlflow_doctor.collect.torch.probe import Probe, has_process_group
from mlflow_doctor.collect.torch.waking import when_imported
from mlflow_doctor.core import switch
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.evidence.loop import Inference, LoopCounts
from mlflow_doctor.core.evidence.measurement import Missing
from mlflow_doctor.core.evidence.store import Encoded, Gathered, encoded
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.core.threads import import_aside

if TYPE_CHECKING:
    from mlflow_doctor.collect.torch.recording.recorder import Recorder

MakeObservers = Callable[[RunContext], Iterable[LoopObserver]]
OnFailure = Callable[[str, BaseException], None]
"""Is given the name of a part that has failed, and its exception."""

_MOST_BYTES = 180_000
_FEW_FACTS = 100


class LoopCollector(Collector):
    """Gathers the evidence of one run's loop.

    The newest collector that is started owns what is seen. Started again after `stop`, it carries on.
    """

    name = LoopCounts.kind

    def __init__(
        self,
        probe: Probe,
        context: RunContext,
        make_observers: MakeObservers,
        on_failure: OnFailure,
        *,
        on_standby: bool = False,
    ) -> None:
        self.opener = threading.get_ident()
        self.recorder: Recorder | None = None
        """It is made at the run's first use of torch."""
        self._probe = probe
        self._context = context
        self._make_observers = make_observers
        self._on_failure = on_failure
        self._on_standby = on_standby
        self._lock = threading.RLock()
        self._tracer = FunctionTracer(context.config.trace, self._lock)
        self._is_making_recorder = False
        self._failure: str | None = None

    def start(self) -> None:
        self.opener = threading.get_ident()
        self._tracer.attach()
        if self.recorder is not None:
            self.recorder.reopen()
        if not self._on_standby:
            self._probe.open(self)
            when_imported("torch", _install, self._probe)

    def collect(self, wait: bool) -> list[Gathered]:
        recorder = self.recorder
        if self._probe.failure:
            return [Missing(LoopCounts.kind, self._probe.failure)]
        failure = self._failure or (recorder and recorder.failure)
        if failure:
            return [Missing(LoopCounts.kind, failure, may_hide_fault=True)]
        if recorder is not None and wait:
            recorder.loop.ranks.wait()

        lost: dict[str, str] = {}
        with self._lock:
            unobserved = dict(self._probe.unobserved)
            if recorder is not None and recorder.loop.has_training:
                counts = recorder.loop.counts()
                measured = recorder.loop.dispatcher.measurements()
                unobserved |= recorder.unobserved()
                lost = recorder.loop.dispatcher.lost
            elif self._tracer.calls:
                counts = LoopCounts()
                measured = [encoded(fact) for fact in self._tracer.fact_counter.facts()]
            else:
                return []
            unobserved |= self._tracer.problems
        missing = [Missing(what, reason) for what, reason in unobserved.items()]
        missing += [Missing(what, reason, may_hide_fault=True) for what, reason in lost.items()]
        return [counts, *_shortened(measured), *missing]

    def stop(self) -> None:
        self._probe.close(self)
        self._tracer.detach()
        if self.recorder is not None:
            self.recorder.close()

    def listener(self) -> Recorder | None:
        if self.recorder is None:
            self._make_recorder()
        return self.recorder

    def interrupt(self) -> None:
        if self.recorder is not None:
            self.recorder.interrupt()

    def _make_recorder(self) -> None:
        with self._lock:
            # A plugin may use torch as it makes its observers, which brings us here again.
            if self.recorder is not None or self._is_making_recorder or self._failure:
                return
            try:
                self._is_making_recorder = True
                self.recorder = self._new_recorder()
            except Exception as error:
                reraise_if_from_signal()
                self._failure = f"the probe failed: {describe(error)}"
                self._on_failure("the probe", error)
            finally:
                self._is_making_recorder = False

    def _new_recorder(self) -> Recorder:
        import_aside("mlflow_doctor.collect.torch.recording.recorder")
        from mlflow_doctor.collect.torch.recording.recorder import Recorder

        observers = list(self._make_observers(self._context))
        if self._context.config.trace:
            observers.insert(0, self._tracer)
        return Recorder(
            self._probe,
            observers,
            lock=self._lock,
            request_check=self._context.request_check,
            on_failure=self._on_failure,
            on_standby=self._on_standby,
        )


class InferenceCollector(Collector):
    """Tells that a run has only evaluated. A run that is reopened for that must keep the evidence of its loop."""

    name = Inference.kind

    def __init__(self, loop: LoopCollector) -> None:
        self._loop = loop

    def collect(self, wait: bool) -> list[Gathered]:
        recorder = self._loop.recorder
        inference = recorder and recorder.loop.inference()
        return [inference] if inference else []


def wake(probe: Probe, make_observers: MakeObservers, on_failure: OnFailure) -> None:
    """Patch torch before any run opens, if the settings allow. It never raises, since it runs inside an import."""
    try:
        is_wanted = switch.is_enabled() and Config.load().probe
    except Exception:  # Bad settings are reported when a run opens.
        reraise_if_from_signal()
        is_wanted = False
    if is_wanted:
        probe.make_standby = partial(_standby, probe, make_observers, on_failure)
        _install(probe)
    else:
        probe.make_standby = None


def _standby(probe: Probe, make_observers: MakeObservers, on_failure: OnFailure) -> LoopCollector:
    collector = LoopCollector(probe, RunContext("", Config.load()), make_observers, on_failure, on_standby=True)
    collector.start()
    return collector


def _install(probe: Probe) -> None:
    if probe.is_installed:
        return
    probe.is_installed = True
    probe.woke_before_ranks = not has_process_group()
    # With half of the patches, the probe would miss calls and then blame the loop for not making them.
    failure: str | None = "a signal interrupted the setting up of the probe"
    try:
        from mlflow_doctor.collect.torch.patches.install import install

        install(probe)
        failure = None
    except Exception as error:
        reraise_if_from_signal()
        failure = f"the probe does not work with this torch: {describe(error)}"
    finally:
        probe.failure = failure


def _shortened(measured: list[Encoded]) -> list[Gathered]:
    """Return the records, less the facts with the longest subjects if there is too much to store.

    Only very long or very many names get near that limit.
    """
    facts = [record for record in measured if record.kind == Fact.kind]
    others = [record for record in measured if record.kind != Fact.kind]
    count = len(facts)
    while len(facts) > _FEW_FACTS and len(json.dumps([facts, others])) > _MOST_BYTES:
        facts.sort(key=lambda fact: len(fact.fields["subject"]))
        del facts[len(facts) * 3 // 4 :]
    if len(facts) < count:
        return [*facts, *others, Missing("some facts", "there were too many to keep them all")]
    return [*facts, *others]
