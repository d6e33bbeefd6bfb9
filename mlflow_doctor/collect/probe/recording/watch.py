"""One run's view of the process. Keeps the probe's failures, and other threads' loops, away from each other."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mlflow_doctor.collect.probe.attach.audience import AUDIENCE
from mlflow_doctor.collect.probe.facts import FactBook
from mlflow_doctor.collect.probe.trace.tracing import Tracer
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.loop import SCHEMA_VERSION, Loop

if TYPE_CHECKING:
    from mlflow_doctor.collect.probe.recording.recorder import Recorder

_MOST_FAILURES = 3
_MOST_BYTES = 180_000


class Watch:
    def __init__(self, config: Config, request_look: Callable[[], None], on_standby: bool = False) -> None:
        self.opener = threading.get_ident()
        self.failure: str | None = None
        self.book = FactBook()
        self.tracer = Tracer(config.trace, self.book)
        self.request_look, self.on_standby = request_look, on_standby
        self.inside_compiled = False
        """Whether the event being told comes from within a function under `torch.compile`."""
        self._recorder: Recorder | None = None
        self._trainer: threading.Thread | None = None
        self._trainer_id: int | None = None
        self._busy = False
        self._failures = 0

    def begin(self) -> None:
        self.opener, self._trainer, self._trainer_id = threading.get_ident(), None, None

    def start_tracing(self) -> None:
        self.tracer.attach(may_import=True)

    def end(self) -> None:
        self.tracer.detach()
        if self._recorder is not None and self.failure is None:
            self._trainer = None  # a run may be ended from any thread
            self.tell("finish")

    def tell(self, event: str, *details: Any) -> None:
        """Call the recorder's method of that name. Never raises."""
        if self._trainer_id != threading.get_ident():
            if self._trainer is not None and self._trainer.is_alive():
                return
            if event == "before_backward":
                self._trainer, self._trainer_id = threading.current_thread(), threading.get_ident()
        with self.book.lock:
            if self._busy or self.failure is not None:
                return
            self._busy = True
            try:
                (self._recorder or self._new_recorder()).receive(event, details)
            except Exception as error:
                self._note_failure(event, error)
            except BaseException:  # Ctrl-C, after which a notebook may well train on
                if self._recorder is not None:
                    self._recorder.interrupt()
                raise
            finally:
                self._busy = False

    def _new_recorder(self) -> Recorder:
        from mlflow_doctor.collect.probe.recording.recorder import Recorder

        self._recorder = Recorder(self)
        return self._recorder

    def _note_failure(self, event: str, error: Exception) -> None:
        self._failures += 1
        if self._recorder is None or self._failures >= _MOST_FAILURES:
            self.failure = f"the probe failed: {describe(error)}"
        else:
            self.book.blind["probe"] = f"{event} failed: {describe(error)}"
            self._recorder.interrupt()  # half an observation must not be judged

    def share_events(self) -> None:
        with self.book.lock:
            if self._recorder is not None:
                self._recorder.share_events()

    def observations(self, wait: bool) -> Loop | None:
        recorder = self._recorder
        if recorder is not None and wait:
            recorder.seen.replicas.wait()
        with self.book.lock:
            trained = recorder is not None and recorder.seen.has_training
            if not trained and not self.tracer.calls:
                return None
            loop = _nothing_seen()
            if recorder is not None and trained:
                recorder.catch_up()
                recorder.seen.export(loop)
            loop["facts"] = self.book.export()
            loop["blind"] = {**AUDIENCE.missing, **loop["blind"], **self.book.blind, **self.tracer.problems}
        return _within_bounds(loop)


def _nothing_seen() -> Loop:
    return Loop(
        schema_version=SCHEMA_VERSION, steps=0, backwards=0, sampled_steps=0, epochs=None, batch_size=None,
        world_size=1, devices=[], parameter_count=0, facts=[], parameters=[], optimizers=[], interludes=[],
        interlude_counts={}, repeats=None, units=[], blind={}, series={}, first_affected={},
    )  # fmt: skip


def _within_bounds(loop: Loop) -> Loop:
    """Only very long or very many names get near the limit. Facts about named things then give way first."""
    if len(loop["facts"]) + len(loop["parameters"]) < 100:
        return loop
    while len(json.dumps(loop)) > _MOST_BYTES and loop["facts"]:
        loop["facts"].sort(key=lambda fact: len(fact["subject"]))
        del loop["facts"][len(loop["facts"]) * 3 // 4 :]
        loop["blind"]["facts"] = "there were too many to keep them all"
    return loop
